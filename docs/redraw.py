"""Run the guides' examples for their pictures, and the notebooks for their outputs: `make pictures`."""

import contextlib
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nbclient
import nbformat

from calib_jax.cli import main

ROOT = Path(__file__).parents[1]
GUIDES = sorted((ROOT / "docs" / "guides").glob("*.md"))
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def run_examples(page: Path, run_command: Callable[[list[str]], object]) -> None:
    """A page's Python and shell blocks, in order, in the working directory."""
    names: dict[str, Any] = {}
    for language, block in re.findall(r"(?s)```(python|sh)\n(.*?)```", page.read_text()):
        if language == "python":
            exec(block, names)
            continue
        for line in block.replace("\\\n", "").splitlines():
            run_command(shlex.split(line, comments=True))


def executed(path: Path, folder: Path) -> Any:
    notebook = nbclient.execute(
        nbformat.read(path, as_version=4), cwd=str(folder), timeout=900, record_timing=False, coalesce_streams=True
    )
    for cell in notebook.cells:
        if "outputs" in cell:  # progress bars are no result
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    return notebook


def redraw(path: Path) -> None:
    print(path.name, flush=True)
    if path.suffix == ".md" and ".png" not in path.read_text():
        return
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if path.suffix == ".ipynb":
            nbformat.write(executed(path, Path(folder)), path)
            return
        run_examples(path, lambda words: words[:1] == ["calib-jax"] and main(words[1:]))
        for picture in Path(folder).glob("*.png"):
            shutil.copy(picture, path.parent)


if __name__ == "__main__":
    for path in [Path(name).resolve() for name in sys.argv[1:]] or [*GUIDES, *NOTEBOOKS]:
        redraw(path)
