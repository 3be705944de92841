"""Everything leaves the process as a program, also for accelerators."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose


@pytest.mark.slow
def test_rows_export_for_any_batch_size(entry):
    logits, labels = entry.inputs()
    if (use := entry.by_row(logits, labels)) is None:
        assert "labels" in entry.parameters  # a summary of all rows
        return
    shape = (*logits.shape[:-2], *jax.export.symbolic_shape("batch"), logits.shape[-1])
    exported = jax.export.export(jax.jit(lambda x: use(x / 1.44)))(jax.ShapeDtypeStruct(shape, np.float32))
    assert_allclose(exported.call(logits[..., :5, :]), use(logits / 1.44)[:5], atol=1e-4)


def test_lowers_for_accelerators_at_full_precision_and_without_the_host(entry):
    program = jax.export.export(jax.jit(entry.answer), platforms=("cuda", "tpu"))(*entry.inputs()).mlir_module()
    assert "callback" not in program
    assert [line for line in program.splitlines() if "stablehlo.dot_general" in line and "HIGHEST" not in line] == []
