"""MkDocs hooks that bring the studies' results and the notebooks into the site. They lie outside `docs`."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

_ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: Any) -> Files:
    for path in (*_ROOT.glob("experiments/*/results/**/*.*"), *_ROOT.glob("notebooks/*.ipynb")):
        files.append(File.generated(config, path.relative_to(_ROOT).as_posix(), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Links are written for the repository, where those folders lie one level higher."""
    return re.sub(r"\.\./(?=(experiments|notebooks)/)", "", markdown)
