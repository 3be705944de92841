from public_names import public_names, signature

import calib_jax as cj
from support import ROOT, succeeds


def test_public_names_and_signatures_are_pinned():
    """Users build on a public name, so adding or changing one takes a line in that file."""
    current = [name + signature(value) for name, value in public_names()]
    assert current == (ROOT / "tests" / "public_api.txt").read_text().splitlines()


def test_the_tables_list_every_method_and_metric():
    fits = {getattr(cj.calibrators, name) for name in cj.calibrators.__all__ if name.startswith("fit_")}
    fits.remove(cj.calibrators.fit_temperature_streamed)  # the same method, for other input
    assert fits == {method.fit for method in cj.calibrators.METHODS.values()}
    assert set(cj.metrics.__all__) - set(cj.metrics.METRICS) == {
        "METRICS",
        "Totals",
        "calibration_intercept",
        "calibration_penalty",
        "calibration_slope",
        "calibration_test",
        "net_benefit",
        "observed_to_expected",
        "reliability",
        "retention",
        "risk_coverage",
        "smooth_reliability",
    }


def test_import_is_light_and_touches_no_device():
    script = (
        "import sys, calib_jax as cj; cj.fit_pipeline, cj.compare, cj.predictions; from jax._src import xla_bridge; "
        "heavy = {'flax', 'tensorflow_datasets', 'matplotlib', 'sklearn', 'orbax', 'PIL', 'optax'}; "
        "print(sorted(heavy & set(sys.modules)), xla_bridge.backends_are_initialized())"
    )
    assert succeeds("-c", script).strip() == "[] False"
