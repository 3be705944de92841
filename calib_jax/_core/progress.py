"""Showing how far long work has come."""

import sys
from typing import Any


def progress_bar(description: str, total: int | None, enabled: bool = True) -> Any:
    """A bar that appears only once work has taken two seconds, and writes sparingly to log files."""
    from tqdm import tqdm  # not tqdm.auto, which warns in a notebook that lacks ipywidgets

    interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(
        desc=description,
        total=total,
        disable=not enabled,
        delay=2,
        leave=False,
        mininterval=0.2 if interactive else 30,
    )
