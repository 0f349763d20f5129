"""Errors for bad arguments. Torch raises RuntimeError for most, and its users catch that."""

__all__ = ["ArgumentTypeError", "ArgumentValueError", "as_torchs"]


class ArgumentValueError(ValueError, RuntimeError):
    pass


class ArgumentTypeError(TypeError, RuntimeError):
    pass


def as_torchs(error: Exception) -> Exception:
    """A plain ValueError or TypeError as one that is also a RuntimeError. Others stay."""
    kinds: dict[type, type[Exception]] = {
        ValueError: ArgumentValueError,
        TypeError: ArgumentTypeError,
    }
    if type(error) not in kinds:
        return error
    return kinds[type(error)](*error.args).with_traceback(error.__traceback__)
