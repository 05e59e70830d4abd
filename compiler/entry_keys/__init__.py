"""The keys of a model entry, checked and turned into `Options`. Does not import torch."""

from compiler.entry_keys.variants import KEYS, NOT_BUILT, Expansion, checked, expand, options_for_call

__all__ = ["KEYS", "NOT_BUILT", "Expansion", "checked", "expand", "options_for_call"]
