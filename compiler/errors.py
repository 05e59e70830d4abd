"""The errors that users see. Each message names a cause and a remedy."""


class ConversionError(Exception):
    """A model could not be converted, or a bundle could not be used."""


class InputError(ConversionError, ValueError):
    """An option, a file or a tensor that the user gave is wrong."""


class UnsupportedError(ConversionError):
    """The model does something that cannot be captured, or that the target cannot express."""


class VerificationError(ConversionError):
    """A program is illegal, does not run, or disagrees with PyTorch."""
