"""The recipes."""

# Each recipe with its default `max_loss`.
RECIPES: dict[str, float | None] = {
    "none": None,
    "fp16": 0.01,
    "bf16": 0.01,
    "int8-weight": 0.02,
    "int4-weight": 0.15,
    "int8-dynamic": 0.02,
    "int8-static": 0.03,
    "int8-integer": 0.03,
}
CALIBRATED_RECIPES = ("int8-static", "int8-integer")
