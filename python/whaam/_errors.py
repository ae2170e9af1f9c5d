"""The exceptions. Only ``Error`` is public."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """The base of every failure in whaam."""

    __module__ = "whaam"


class FileError(Error):
    """A file could not be read or written."""


class ModelError(Error):
    """The model is not valid ONNX."""


class UnsupportedError(Error):
    """The model is valid, but uses something that whaam lacks."""


class InputError(Error):
    """An input is missing, or has the wrong shape, type or values."""


class DataError(Error):
    """A data file is malformed or does not fit the model."""


class OptionError(Error):
    """An option has a value that cannot be used."""


class DivergedError(Error):
    """The loss or the weights stopped being finite."""


class OutOfMemoryError(Error):
    """The memory that the job needs is not available."""


class CustomOpError(Error):
    """A function of a custom op failed."""


class InternalError(Error):
    """A bug in whaam."""


_BY_KIND: dict[str, type[Error]] = {
    "Io": FileError,
    "Model": ModelError,
    "Unsupported": UnsupportedError,
    "Input": InputError,
    "Data": DataError,
    "Options": OptionError,
    "Diverged": DivergedError,
    "Memory": OutOfMemoryError,
    "CustomOp": CustomOpError,
}


def of_kind(kind: str, message: str) -> Error:
    """The exception for a failure of the native module."""
    return _BY_KIND.get(kind, InternalError)(message)


def check_is_list(keyword: str, names: object) -> None:
    """Refuse a single name where a list of names is expected."""
    if isinstance(names, str):
        raise OptionError(f"{keyword} takes a list of names, such as {[names]}")


@contextmanager
def checking_options() -> Iterator[None]:
    """Report an argument that the native module cannot convert as whaam's own error."""
    try:
        yield
    except (TypeError, OverflowError) as error:
        raise OptionError(" ".join([str(error), *getattr(error, "__notes__", [])])) from None
