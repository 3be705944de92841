"""The `calib-jax` command."""

import sys
import warnings
from collections.abc import Sequence

from calib_jax.cli._parser import build_parser

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 0, or 1 after a message about the input."""
    flags = build_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            flags.run(flags)
    except KeyboardInterrupt:
        return 130
    except MemoryError:
        print("error: out of memory. Split the file into parts.", file=sys.stderr)
        return 1
    except (ValueError, TypeError, OSError, FloatingPointError) as error:
        message = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and error.filename else error
        print(f"error: {message}", file=sys.stderr)
        return 1
    return 0
