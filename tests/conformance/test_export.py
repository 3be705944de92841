"""Everything leaves the process as a program, also for accelerators."""

import jax
import numpy as np
from enrolled import WAYS_THROUGH_THE_GUARD, families
from numpy.testing import assert_allclose


@families(but="metrics", slow=(*WAYS_THROUGH_THE_GUARD, "fit_bayesian"))  # metrics sum all rows up
def test_rows_export_for_any_batch_size(family):
    logits, labels = family.inputs()
    uses = {entry.name: entry.by_row(logits, labels) for entry in family.entries}
    program = jax.jit(lambda x: {name: use(x / 1.44) for name, use in uses.items()})
    shape = (*logits.shape[:-2], *jax.export.symbolic_shape("batch"), logits.shape[-1])
    found = jax.export.export(program)(jax.ShapeDtypeStruct(shape, np.float32)).call(logits[..., :5, :])
    for name, use in uses.items():
        assert_allclose(found[name], np.asarray(use(logits / 1.44))[:5], atol=1e-4, err_msg=name)


@families(quick=WAYS_THROUGH_THE_GUARD)
def test_lowers_for_accelerators_at_full_precision_and_without_the_host(family):
    program = jax.export.export(jax.jit(family.answers), platforms=("cuda", "tpu"))(*family.inputs()).mlir_module()
    assert "callback" not in program
    assert [line for line in program.splitlines() if "stablehlo.dot_general" in line and "HIGHEST" not in line] == []
