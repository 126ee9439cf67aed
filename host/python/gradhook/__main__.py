"""The `gradhook` command."""

import signal
import sys

from gradhook import _native


def main() -> None:
    # Python's own handler would hold Ctrl-C back until the command has ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.run_command(["gradhook", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
