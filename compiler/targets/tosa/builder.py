from compiler.primitives.tosa.builder import TosaBuilder  # noqa: F401
