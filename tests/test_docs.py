"""Every example in the docstrings, the README, the docs and the notebooks runs, and prints what it shows."""

import doctest
import importlib
import inspect
import re

import jax
import nbformat
import numpy as np
import pandas as pd
import pytest
from blocks import agree, run_examples, with_outputs, write_photos
from public_names import public_names
from redraw import GUIDES, NOTEBOOKS, PAGES, executed

import calib_jax as cj
from calib_jax._core.frozen import KINDS
from calib_jax.cli import main
from calib_jax.cli._parser import build_parser
from experiments.common import flags
from support import ROOT, members, synthetic

# Examples may show what the library warns of.
pytestmark = pytest.mark.filterwarnings("ignore::calib_jax.CalibrationWarning")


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


@pytest.fixture
def users_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("val", "test", "new")):
        logits, labels = synthetic(seed, rows=400, classes=2, temperature=2)
        np.savez(f"{name}.npz", logits=logits, labels=labels)
        frame = pd.DataFrame(logits, columns=["nevus", "melanoma"]).assign(
            label=labels, patient=np.arange(400) // 2, site="A"
        )
        frame.to_csv(f"{name}.csv", index=False)
    np.savez("members.npz", **dict(zip(("logits", "labels"), members(), strict=True)))
    write_photos(tmp_path / "photos")


@pytest.mark.usefixtures("users_files")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_examples_and_links(page, request):
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
    if "load_pretrained(" in page.read_text():
        request.getfixturevalue("shared")  # runs that have the data also reach the hub
    check_examples(page)


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
@pytest.mark.slow
def test_a_guide_runs_in_an_empty_folder_and_draws_its_pictures(page, tmp_path, monkeypatch, request):
    if "import torch" in page.read_text() or "transformers" in page.read_text():
        pytest.importorskip("transformers" if "transformers" in page.read_text() else "torch")
    if "from_pretrained(" in page.read_text():  # runs that have the data also reach the hub
        (tmp_path / "imagenette").symlink_to(request.getfixturevalue("shared") / "imagenette")
    monkeypatch.chdir(tmp_path)
    try:
        examples = check_examples(page)
    finally:
        KINDS.pop("mylab.flattening", None)
    assert all(example.shown is not None for example in examples if example.needs_output), "an output is not shown"
    assert {path.name for path in tmp_path.glob("*.png")} == set(re.findall(r"\]\(([\w-]+\.png)", page.read_text()))


def check_examples(page):
    examples = list(run_examples(page.read_text(), run_command))
    stale = [f"It shows\n{each.shown}but printed\n{each.printed}" for each in examples if each.is_stale]
    assert not stale, "\n".join([*stale, f"If the new output is right: make pictures ARGS={page.relative_to(ROOT)}"])
    return examples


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
@pytest.mark.slow
def test_a_notebook_runs_and_is_stored_with_its_outputs(path, tmp_path):
    def cells_with_output(notebook):
        return [bool(cell.get("outputs")) for cell in notebook.cells]

    assert cells_with_output(executed(path, tmp_path)) == cells_with_output(nbformat.read(path, as_version=4))
