"""What a result came from: code, versions and hardware."""

import hashlib
import importlib.metadata
import os
import platform
from pathlib import Path
from typing import Any

import jax

import calib_jax
import experiments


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
    """Ours comes from the code: an editable install keeps the version at which it was installed."""
    installed = {name: importlib.metadata.version(name) for name in ("jax", "flax", "optax", "numpy", *extra)}
    return {"python": platform.python_version(), "calib_jax": calib_jax.__version__} | installed
