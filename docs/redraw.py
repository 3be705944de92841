"""Refresh the pages' outputs and pictures, the figures, and the notebooks' outputs: `make pictures`.

Name pages, notebooks or `docs/drawings.py` to refresh only those.
"""

import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import drawings
import nbclient
import nbformat
from blocks import run_examples, with_outputs, write_photos

from calib_jax.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("docs/guides/*.md")),
]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def executed(path: Path, folder: Path) -> Any:
    notebook = nbclient.execute(
        nbformat.read(path, as_version=4), cwd=str(folder), timeout=900, record_timing=False, coalesce_streams=True
    )
    for cell in notebook.cells:
        if "outputs" in cell:  # progress bars are no result
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    return notebook


def run_command(words: list[str]) -> None:
    if words[:1] == ["calib-jax"] and words[1] != "demo" and main(words[1:]) == 1:
        raise RuntimeError(f"This command failed: {' '.join(words)}")


def refresh_page(page: Path, folder: Path) -> None:
    markdown = page.read_text()
    if 'load_folder("imagenette/' in markdown:
        if "CALIB_JAX_DATA" not in os.environ:
            print("  left as it is: CALIB_JAX_DATA must name a folder that holds imagenette/")
            return
        (folder / "imagenette").symlink_to(Path(os.environ["CALIB_JAX_DATA"], "imagenette"))
    write_photos(folder / "photos")
    page.write_text(with_outputs(markdown, run_examples(markdown, run_command)))
    for picture in folder.glob("*.png"):
        shutil.copy(picture, page.parent)


def redraw(path: Path) -> None:
    print(path.name, flush=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if path.suffix == ".ipynb":
            nbformat.write(executed(path, Path(folder)), path)
        elif path.suffix == ".py":
            drawings.draw_all(ROOT / "docs" / "figures")
        else:
            refresh_page(path, Path(folder))


if __name__ == "__main__":
    for path in [Path(name).resolve() for name in sys.argv[1:]] or [Path(drawings.__file__), *PAGES, *NOTEBOOKS]:
        redraw(path)
