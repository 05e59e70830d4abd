"""The builder of primitives that lowering rules call, and what each target makes of them."""
