"""Starts the `nibble` command that the package carries."""

import os
import signal
import sys

from ._native import COMMAND


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would pass that on
    os.execv(COMMAND, ["nibble", *sys.argv[1:]])


if __name__ == "__main__":
    main()
