"""The `torchhk` command."""

import logging
import sys
import warnings
from collections.abc import Sequence

from .arguments import build_parser
from .commands import COMMANDS, print_diagnostic

_FAILURE_STATUS = 1
_INTERRUPT_STATUS = 130  # 128 + SIGINT, as shells report it


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, or in `sys.argv`, and return its exit status. A failure prints one line to stderr."""
    arguments = build_parser().parse_args(argv)
    logging.getLogger("trimesh").setLevel(logging.ERROR)  # Its warnings would repeat the error of a reader.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_diagnostic(f"warning: {message}")
            COMMANDS[arguments.command](arguments)
            sys.stdout.flush()  # A write error is then reported here, and not at interpreter exit.
    except (ValueError, OSError, MemoryError, ImportError) as error:
        message = str(error).replace('columns="all"', "--columns all")
        print_diagnostic(f"error: {message}")
        return _FAILURE_STATUS
    except KeyboardInterrupt:
        print_diagnostic("interrupted")
        return _INTERRUPT_STATUS
    return 0
