"""Orthogonal rotations that leave a model's function as it is, and make it easier to quantize.

A few channels of a transformer are far larger than the rest. A rotation spreads them over all channels, and the weights
on both sides undo it, as in QuaRot (Ashkboos et al., 2024) and SpinQuant (Liu et al., 2024).
"""
