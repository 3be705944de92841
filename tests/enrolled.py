"""The library's fits, metrics, pools and decisions, and a user's, for the conformance suite."""

import dataclasses
import functools

import jax
import own
import pytest
from numpy.testing import assert_allclose

import calib_jax as cj
from experiments.accelerator import enrolled
from experiments.accelerator.enrolled import LOOSE, Entry
from support import in_tiers

ENTRIES = [
    *enrolled.ENTRIES,
    Entry("own_calibrator", own.fit_flattening),
    Entry("own_in_a_chain", functools.partial(cj.calibrators.fit_chain, fits=[own.fit_flattening] * 2)),
    Entry("own_pool", functools.partial(cj.ensembles.fit_joint, pool=own.softest_pool), takes_members=True),
]


def check(entry, actual, expected):
    def close(a, b):
        assert_allclose(a, b, atol=entry.tolerance, rtol=1e-5, err_msg=entry.name)

    jax.tree.map(close, actual, expected)


@dataclasses.dataclass(frozen=True)
class Family:
    """Entries that share kernels. In one program, what they have in common is compiled once."""

    name: str
    entries: tuple[Entry, ...]

    def inputs(self, *arguments, **options):
        return self.entries[0].inputs(*arguments, **options)

    def answers(self, logits, labels):
        return {entry.name: entry.answer(logits, labels) for entry in self.entries}

    def check(self, actual, expected):
        for entry in self.entries:
            check(entry, actual[entry.name], expected[entry.name])


_SHARED_KERNELS = {
    "metrics": (*cj.metrics.__all__, "totals"),
    "affine": LOOSE,
    "sigmoids": ("fit_platt", "fit_beta"),
    "temperatures": ("fit_identity", "fit_temperature", "fit_ensemble_temperature", "soft_temperature"),
    "steps": ("fit_chain", "fit_histogram", "fit_isotonic", "fit_multiclass_isotonic", "fit_venn_abers"),
    "own": ("own_calibrator", "own_in_a_chain"),
}


def _family_of(entry):
    """A new entry that is not listed is a family of its own."""
    if entry.name.startswith(("certify", "conformal")):
        return "decisions"
    if entry.takes_members:
        return "orders" if "labels" in entry.parameters else "pools"
    return next((name for name, names in _SHARED_KERNELS.items() if entry.name in names), entry.name)


FAMILIES = [
    Family(name, tuple(entry for entry in ENTRIES if _family_of(entry) == name))
    for name in dict.fromkeys(map(_family_of, ENTRIES))
]


NAMES = [family.name for family in FAMILIES]
# Labelled rows and single rows, members, and a user's code.
WAYS_THROUGH_THE_GUARD = ("temperatures", "pools", "own")


def families(*, but=None, quick=(), slow=None):
    """Parametrises a test over the families that it applies to. A family's tests share a worker, and its programs."""
    tiers = in_tiers([name for name in NAMES if name != but], quick=quick, slow=slow)
    return pytest.mark.parametrize(
        "family",
        [
            pytest.param(FAMILIES[NAMES.index(name)], id=name, marks=[*marks, pytest.mark.xdist_group(name)])
            for (name,), marks, _ in tiers
        ],
    )
