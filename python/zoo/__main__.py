"""The `zoo` command."""

import signal
import sys

from . import _native


def main() -> int:
    # Python's handler would only take note of a Ctrl-C, and the command never returns to look.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(["zoo", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
