"""The ``whaam`` command."""

import signal
import sys

from whaam import _native


def main() -> int:
    """Run the command and return its exit status."""
    # Python's own handler would only note Ctrl-C, and act on it after the command had ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(sys.argv)


if __name__ == "__main__":
    sys.exit(main())
