"""MkDocs hooks that typeset formulas, and bring in the studies' results, the notebooks and the changelog."""

import html
import re
from pathlib import Path
from typing import Any

from latex2mathml.converter import convert
from mkdocs.structure.files import File, Files

_ROOT = Path(__file__).parents[1]
_FORMULA = re.compile(r'(?s)<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>')


def on_files(files: Files, config: Any) -> Files:
    for path in (*_ROOT.glob("experiments/**/results/**/*.*"), *_ROOT.glob("notebooks/*.ipynb")):
        files.append(File.generated(config, path.relative_to(_ROOT).as_posix(), abs_src_path=str(path)))
    changes = (_ROOT / "CHANGELOG.md").read_text().replace("](docs/", "](")
    files.append(File.generated(config, "CHANGELOG.md", content=changes))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Links are written for the repository, where those folders lie one level higher."""
    return re.sub(r"\.\./(?=(experiments|notebooks)/|CHANGELOG)", "", markdown)


def on_page_content(content: str, **_: Any) -> str:
    """LaTeX becomes MathML, which a browser draws without a script or a network."""

    def typeset(match: re.Match) -> str:
        mathml = convert(html.unescape(match[2]), display="block" if match[1] == "div" else "inline")
        return f'<{match[1]} class="formula">{mathml}</{match[1]}>'

    return _FORMULA.sub(typeset, content)
