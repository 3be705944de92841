"""The `calib-jax` command."""

import contextlib
import importlib
import re
import sys
import warnings
from collections.abc import Sequence

from calib_jax._core.words import naming_flags
from calib_jax.cli._parser import build_parser
from calib_jax.cli._process import quick_start

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 0, 1 after a message about the input, or 3 for a monitor's alarm.

    Without `argv` the process is taken to be the command's own, and gets a compilation cache.
    """
    flags = build_parser().parse_args(argv)
    try:
        with naming_flags(), warnings.catch_warnings(), quick_start() if argv is None else contextlib.nullcontext():
            # Only now, so that help and usage errors come at once.
            module = "_multilabel" if getattr(flags, "multi_label", False) else "_commands"
            commands = importlib.import_module(f"calib_jax.cli.{module}")
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            return getattr(commands, flags.command)(flags) or 0
    except KeyboardInterrupt:
        return 130
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)):
            raise
        print("error: out of memory. Split the file into parts, or use a simpler --method.", file=sys.stderr)
        return 1
    except (ValueError, TypeError, OSError, FloatingPointError) as error:
        message = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and error.filename else error
        print(f"error: {message}", file=sys.stderr)
        return 1
