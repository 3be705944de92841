"""The library's fits, metrics, pools and decisions, and a user's, for the conformance suite."""

import functools

import jax
import own
from numpy.testing import assert_allclose

import calib_jax as cj
from experiments.accelerator import enrolled
from experiments.accelerator.enrolled import Entry

ENTRIES = [
    *enrolled.ENTRIES,
    Entry("own_calibrator", own.fit_flattening),
    Entry("own_in_a_chain", functools.partial(cj.calibrators.fit_chain, fits=[own.fit_flattening] * 2)),
    Entry("own_pool", functools.partial(cj.ensembles.fit_joint, pool=own.softest_pool), takes_members=True),
]


def check(entry, actual, expected):
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=entry.tolerance, rtol=1e-5), actual, expected)
