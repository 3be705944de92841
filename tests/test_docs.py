"""Every example in the docstrings, the README, the docs and the notebooks runs."""

import doctest
import importlib
import re
import shlex

import jax
import make_api
import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import calib_jax as cj
from calib_jax._core.frozen import KINDS
from calib_jax.cli import main
from calib_jax.cli._parser import build_parser
from experiments.common import flags
from support import ROOT, members, synthetic

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_api_reference_is_current():
    assert (ROOT / "docs" / "api.md").read_text() == make_api.render(), "run `make api`"


@pytest.mark.slow
def test_docstring_examples(tmp_path, monkeypatch):
    text = make_api.render()
    monkeypatch.chdir(tmp_path)
    names = {"cj": cj, "jax": jax, "jnp": jax.numpy, "np": np}
    examples = doctest.DocTestParser().get_doctest(text.replace("```\n", "\n"), names, "api", None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples)
    assert attempted > 20 and not failed


@pytest.fixture
def users_files(tmp_path, monkeypatch, request):
    request.addfinalizer(lambda: KINDS.pop("mylab.flattening", None))
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("val", "test", "new")):
        logits, labels = synthetic(seed, rows=400, classes=2, temperature=2)
        np.savez(f"{name}.npz", logits=logits, labels=labels)
        frame = pd.DataFrame(logits, columns=["nevus", "melanoma"]).assign(
            label=labels, patient=np.arange(400) // 2, site="A"
        )
        frame.to_csv(f"{name}.csv", index=False)
    np.savez("members.npz", **dict(zip(("logits", "labels"), members(), strict=True)))
    for index in range(20):
        (folder := tmp_path / "photos" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40, 36), (200 * (index % 2), index, 90)).save(folder / f"{index}.png")


@pytest.mark.usefixtures("users_files")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_examples_and_links(page, request):
    text, names = page.read_text(), {}
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for language, block in re.findall(r"(?s)```(python|sh)\n(.*?)```", text):
        if language == "python":
            if "load_pretrained" in block:
                request.getfixturevalue("shared")  # runs that have the data also reach the hub
            exec(block, names)
            continue
        for line in block.replace("\\\n", "").splitlines():
            run_command(shlex.split(line, comments=True))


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


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_notebook(path, tmp_path):
    notebook = nbclient.execute(nbformat.read(path, as_version=4), cwd=tmp_path, timeout=400)
    assert any(cell.get("outputs") for cell in notebook.cells)
