"""Errors for the bad calls that torch's layers answer with something other than a RuntimeError."""

from gradops_utils.errors import ArgumentTypeError


class DtypeError(ArgumentTypeError, ValueError):
    pass


class NotATensorError(ArgumentTypeError, AttributeError):
    pass


class NotAPairError(NotATensorError, IndexError):
    pass
