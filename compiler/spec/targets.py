"""The targets, as far as a model list and a bundle need to know them."""

TARGETS = ("tosa", "stablehlo", "linalg")
DEFAULT_TARGETS = ("tosa", "stablehlo")
DEFAULT_STABLEHLO_VERSION = "1.9.0"
TOSA_EXTENSIONS = (
    "int16", "int4", "bf16", "fp8e4m3", "fp8e5m2", "fft", "variable", "controlflow", "doubleround", "inexactround",
    "dynamic",
)  # fmt: skip
