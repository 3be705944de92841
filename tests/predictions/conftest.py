import pandas as pd
import pytest

from calib_jax.predictions import Model


@pytest.fixture
def saved(tmp_path):
    def save(content, name="a.csv"):
        content = content.to_csv(index=False) if isinstance(content, pd.DataFrame) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.fixture
def model_for():
    """What `fit` would remember of a file, with a calibrator that changes nothing and needs no compiling."""

    def model(found):
        remembered = {name: getattr(found, name) for name in ("finest_gaps", "positive", "layout", "percent")}
        about = found.class_names, found.scores, found.num_members, found.score_columns, tuple(found.columns)
        return Model(lambda logits: logits, None, "none", *about, **remembered)

    return model
