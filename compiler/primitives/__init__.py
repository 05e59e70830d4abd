"""The second IR: primitives, the builder that makes them, and what each one means."""
