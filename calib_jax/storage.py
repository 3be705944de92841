"""For a cache of your own: files that are never half-written, and keys that follow the settings."""

from typing import Any

from calib_jax._core.atomic import atomic_write
from calib_jax._core.identity import describe, hidden_digest

__all__ = ["atomic_write", "identify"]


def identify(setting: Any) -> str:
    """Make a key for a cache from a setting, such as a dataclass, a function or an array.

    A function counts by its bytecode and by what it reads, and an array by its values.

    Returns:
        Text that is the same in every process for equal settings, and differs otherwise.

    Examples:
        >>> dimming = lambda factor: lambda key, image: factor * image
        >>> [cj.storage.identify(dimming(0.5)) == cj.storage.identify(dimming(x)) for x in (0.5, 0.6)]
        [True, False]
    """
    return " ".join(filter(None, [describe(setting), hidden_digest(setting)]))
