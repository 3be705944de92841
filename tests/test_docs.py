"""Every example in the docstrings, the README, the docs and the notebooks runs, and prints what it shows."""

import doctest
import importlib
import inspect
import re

import jax
import nbformat
import numpy as np
import pytest
from blocks import agree, run_examples, with_outputs, write_photos
from public_names import public_names
from redraw import NOTEBOOKS, PAGES, executed

import calib_jax as cj
from calib_jax._core.frozen import KINDS
from calib_jax.cli import main
from calib_jax.cli._parser import build_parser
from experiments.common import flags
from support import ROOT

# Examples may show what the library warns of.
pytestmark = pytest.mark.filterwarnings("ignore::calib_jax.CalibrationWarning")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def test_every_module_has_its_page():
    modules = {name for name in cj.__all__ if inspect.ismodule(getattr(cj, name))}
    assert {page.stem for page in (ROOT / "docs" / "api").iterdir()} == modules | {"index", "top-level", "extending"}


def test_the_version_is_the_same_everywhere():
    assert f"\nversion: {cj.__version__}\n" in (ROOT / "CITATION.cff").read_text()


@pytest.mark.slow
def test_docstring_examples(tmp_path, monkeypatch):
    text = "\n\n".join(inspect.cleandoc(value.__doc__ or "") for _, value in public_names() if callable(value))
    monkeypatch.chdir(tmp_path)
    names = {"cj": cj, "jax": jax, "jnp": jax.numpy, "np": np}
    examples = doctest.DocTestParser().get_doctest(text, names, "api", None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples)
    assert attempted > 100 and not failed


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files(page):
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("page", PAGES, ids=name_of)
@pytest.mark.slow
def test_a_page_runs_and_prints_what_it_shows(page, tmp_path, monkeypatch, request):
    markdown = page.read_text()
    for package in re.findall(r"(?m)^(?:import|from) (torch|transformers)\b", markdown):
        pytest.importorskip(package)
    if "_pretrained(" in markdown:  # runs that have the data also reach the hub
        (tmp_path / "imagenette").symlink_to(request.getfixturevalue("shared") / "imagenette")
    write_photos(tmp_path / "photos")
    monkeypatch.chdir(tmp_path)
    try:
        examples = list(run_examples(markdown, run_command))
    finally:
        KINDS.pop("mylab.flattening", None)
    stale = [f"It shows\n{each.shown}but printed\n{each.printed}" for each in examples if each.is_stale]
    assert not stale, "\n".join([*stale, f"If the new output is right: make pictures ARGS={name_of(page)}"])
    if page.parent.name == "guides":
        assert all(each.shown is not None for each in examples if each.needs_output), "an output is not shown"
    assert all(f"]({picture.name})" in markdown for picture in tmp_path.glob("*.png"))


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ("Met:  NLL 0.251\non 1,201 rows, on 2031-02-03", True),
        ("Met: NLL 0.270 on 1,200 rows, on 2026-01-01", False),
        ("Met: NLL -0.250 on 1,200 rows, on 2026-01-01", False),
        ("Met: NLL nan on 1,200 rows, on 2026-01-01", False),
        ("Broken: NLL 0.250 on 1,200 rows, on 2026-01-01", False),
    ],
)
def test_an_output_may_differ_only_in_last_digits_dates_and_spacing(printed, expected):
    assert agree("Met: NLL 0.250 on 1,200 rows, on 2026-01-01", printed) == expected


def test_a_stale_output_is_noticed_and_replaced():
    page = "```python\nprint(2 * 3)\n```\n\n```text\n9\n```\n\n```sh\nmake test\n```\n\n```text\nkept\n```\n"
    assert [example.is_stale for example in run_examples(page, run_command)] == [True, False]
    assert with_outputs(page, run_examples(page, run_command)) == page.replace("9", "6")


def run_command(words):
    """The demo and the studies take too long here and have tests of their own, so only their flags are checked."""
    if words[:2] == ["calib-jax", "demo"]:
        build_parser().parse_args(words[1:])
    elif words[:1] == ["calib-jax"]:
        assert main(words[1:]) == 0
    elif "--preset" in words and "--extend" not in words:
        study = importlib.import_module(f"{words[words.index('-m') + 1]}.presets")
        parser = flags.build_parser("")
        flags.preset_from(parser, *parser.parse_known_args(words[words.index("--preset") :]), study.PRESETS)
    elif words[:1] == ["make"]:
        assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.release
def test_a_notebook_runs_and_is_stored_with_its_outputs(path, tmp_path):
    def cells_with_output(notebook):
        return [bool(cell.get("outputs")) for cell in notebook.cells]

    assert cells_with_output(executed(path, tmp_path)) == cells_with_output(nbformat.read(path, as_version=4))
