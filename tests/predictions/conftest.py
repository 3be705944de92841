import pandas as pd
import pytest


@pytest.fixture
def saved(tmp_path):
    def save(content, name="a.csv"):
        content = content.to_csv(index=False) if isinstance(content, pd.DataFrame) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save
