"""The API reference, the page of conventions and the library's messages agree with the code."""

import fnmatch
import inspect
import re

import pytest
from public_names import public_names

import calib_jax as cj
from support import ROOT

CONVENTIONS = (ROOT / "docs" / "conventions.md").read_text()


def taking(keyword):
    functions = ((name, value) for name, value in public_names() if inspect.isroutine(value))
    return {name for name, function in functions if keyword in inspect.signature(function).parameters}


def rows_under(heading):
    section = CONVENTIONS.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if line.startswith("| ")]


def names_in(text):
    return set(re.findall(r"`(.*?)`", text))


def test_every_top_level_name_is_on_one_page():
    pages = "".join(page.read_text() for page in (ROOT / "docs" / "api").iterdir())
    assert sorted(re.findall(r"(?m)^::: calib_jax\.(\w+)$", pages)) == sorted(cj.__all__)


@pytest.mark.parametrize(
    "keyword", ["positive", "positive_class", "alpha", "coverage", "max_missed", "shares", "prevalence", "key", "group"]
)
def test_the_table_of_names_lists_the_functions_that_take_each(keyword):
    places = [where for _, name, _, where in rows_under("Names that differ") if name == f"`{keyword}`"]
    assert names_in(" ".join(places)) == taking(keyword)


def test_a_seed_is_0_by_default_and_never_beside_a_key():
    functions = dict(public_names())
    assert {inspect.signature(functions[name]).parameters["seed"].default for name in taking("seed")} == {0}
    assert not taking("seed") & taking("key")


def test_every_function_that_takes_weights_has_one_kind_of_them():
    patterns = [pattern for *_, where in rows_under("Weights") for pattern in names_in(where)]
    matches = [fnmatch.filter(taking("weights"), pattern) for pattern in patterns]
    assert all(matches)
    assert sorted(name for names in matches for name in names) == sorted(taking("weights"))
