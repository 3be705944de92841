"""What a result came from: data, code, versions and hardware."""

import functools
import hashlib
import importlib.metadata
import os
import platform
from pathlib import Path
from typing import Any

import jax

import calib_jax
import experiments


@functools.cache
def fingerprint(path: Path) -> str:
    """A hash of the name, size and both ends of every file under `path`: quick even for a large set."""
    checksum = hashlib.sha256()
    for file in sorted(path.rglob("[!.]*")):
        if file.is_file():
            size, start = file.stat().st_size, 1 << (16 if file.suffix.lower() in (".jpg", ".jpeg", ".png") else 20)
            with open(file, "rb") as stream:
                checksum.update(f"{file.relative_to(path)}:{size}".encode() + stream.read(start))
                stream.seek(max(size - 4096, 0))
                checksum.update(stream.read())
    return checksum.hexdigest()[:16]


def code_digest() -> str:
    """A hash of our source, less the figures, so that restyling a plot recomputes nothing."""
    files = [
        file for root in (calib_jax.__file__, experiments.__file__) for file in sorted(Path(root).parent.rglob("*.py"))
    ]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files if file.name != "figures.py")).hexdigest()


def hardware() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": names[0] if names else platform.processor(),
        "cores": os.cpu_count(),
        "devices": [device.device_kind for device in jax.devices()],
        "processes": jax.process_count(),
    }


def versions(*extra: str) -> dict[str, str]:
    packages = ("calib_jax", "jax", "flax", "optax", "numpy", *extra)
    return {"python": platform.python_version()} | {name: importlib.metadata.version(name) for name in packages}
