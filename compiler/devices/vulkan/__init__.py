"""Vulkan: a VGF file, from the model converter of the ML SDK for Vulkan."""
