"""PopART's exceptions and its logger.

PopART's programs catch ``popart_exception``, so every failure that leaves this package is one.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from whaam._errors import Error, OutOfMemoryError

LOG = logging.getLogger("whaam.popart")
# PopART's levels, with Python's numbers. Python has no TRACE and no OFF.
_LEVELS = {"TRACE": 5, "DEBUG": 10, "INFO": 20, "WARN": 30, "ERR": 40, "CRITICAL": 50, "OFF": 60}


class popart_exception(Error):
    """Every failure of this module."""


class poplar_exception(Error):
    """Never raised, since there is no Poplar. Programs may still catch it."""


class OutOfMemoryException(popart_exception):
    """The memory that a session needs is not available."""


@contextmanager
def as_popart_errors() -> Iterator[None]:
    """Raise whaam's errors, and those of files, as PopART's."""
    try:
        yield
    except popart_exception:
        raise
    except OutOfMemoryError as error:
        raise OutOfMemoryException(str(error)) from error
    except (Error, OSError) as error:
        raise popart_exception(str(error)) from error


class Logger:
    """Writes to Python's logger ``whaam.popart``."""

    debug = LOG.debug
    info = LOG.info
    warn = LOG.warning
    error = LOG.error
    critical = LOG.critical

    def setLevel(self, level: str) -> None:
        """Take one of TRACE, DEBUG, INFO, WARN, ERR, CRITICAL and OFF."""
        name = level.upper().replace("ERROR", "ERR")
        if name not in _LEVELS:
            raise popart_exception(f"there is no level '{level}'; expected one of {[*_LEVELS]}")
        LOG.setLevel(_LEVELS[name])


def getLogger(name: str = "all") -> Logger:
    """The one logger, whatever the name."""
    return Logger()
