import numpy as np
import pytest

import calib_jax as cj


@pytest.fixture
def read(tmp_path):
    """Scores and labels, as the library reads them from a file that has every digit."""

    def from_a_file(values, labels=None, *, column="risk", **options):
        labels = np.arange(len(values)) % 2 if labels is None else labels
        rows = (f"{score!r},{('well', 'ill')[label]}" for score, label in zip(values.tolist(), labels, strict=True))
        (tmp_path / "scores.csv").write_text("\n".join([f"{column},label", *rows]))
        if "model" not in options:
            options |= {"classes": ["well", "ill"], "positive": "ill"}
        return cj.predictions.read(tmp_path / "scores.csv", with_labels="model" not in options, **options)

    return from_a_file
