"""`cj.sklearn.CalibratedClassifier` beside scikit-learn's `CalibratedClassifierCV`: test NLL on its bundled data."""

import argparse
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits
from tqdm import tqdm

import calib_jax as cj


def _diabetes(return_X_y: bool) -> tuple[np.ndarray, np.ndarray]:
    """Whether the disease progressed more than the median: the one noisy problem among them."""
    features, progression = datasets.load_diabetes(return_X_y=return_X_y)
    return features, progression > np.median(progression)


# Each with its numbers of training rows, few and many. The other rows are the test set.
DATA: dict[str, tuple[Callable[..., Any], tuple[int, int]]] = {
    "breast cancer": (datasets.load_breast_cancer, (50, 300)),
    "diabetes": (_diabetes, (50, 300)),
    "iris": (datasets.load_iris, (50, 100)),
    "wine": (datasets.load_wine, (50, 100)),
    "digits": (datasets.load_digits, (100, 600)),
}
MODELS = {
    "forest": RandomForestClassifier(50, random_state=0),
    "boosting": HistGradientBoostingClassifier(max_iter=30, learning_rate=0.3, min_samples_leaf=5, max_leaf_nodes=8),
    "naive Bayes": GaussianNB(),
    "SVM": make_pipeline(StandardScaler(), SVC()),
}
THEIRS = ("sigmoid", "isotonic", "temperature")
_LEAST = 1e-6  # a probability of 0, which isotonic regression gives, costs no more than this one


def compare(model: Any, X: np.ndarray, y: np.ndarray, rows: int, seed: int) -> dict[str, float]:
    """Each method's test NLL on one random split."""
    X_train, X_test, y_train, y_test = train_test_split(X, y, train_size=rows, stratify=y, random_state=seed)

    def nll(classifier: Any) -> float:
        probs = classifier.predict_proba(X_test).clip(_LEAST)
        return log_loss(y_test, probs / probs.sum(axis=1, keepdims=True))

    found = {"ours": nll(cj.sklearn.CalibratedClassifier(model).fit(X_train, y_train))}
    return found | {name: nll(CalibratedClassifierCV(model, method=name).fit(X_train, y_train)) for name in THEIRS}


def measure(draws: int) -> pd.DataFrame:
    records = []
    for name, model, size, seed in tqdm(list(itertools.product(DATA, MODELS, range(2), range(draws))), disable=None):
        load, sizes = DATA[name]
        X, y = load(return_X_y=True)
        found = compare(MODELS[model], X, y, sizes[size], seed)
        records.append({"rows": ("few", "many")[size], "model": model, "data": name, "seed": seed} | found)
    return pd.DataFrame(records)


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    """Mean NLL over ours, as a geometric mean over the data sets. "best" picks their best method for each case."""
    nll = results.drop(columns="seed").groupby(["rows", "model", "data"], sort=False).mean()
    ratios = np.log(nll.assign(best=nll[list(THEIRS)].min(axis=1)).div(nll.ours, axis=0)).drop(columns="ours")
    overall = pd.concat({"all": ratios.groupby("rows").mean()}, names=["model"]).swaplevel()
    by_model = ratios.groupby(["rows", "model"], sort=False).mean()
    return np.exp(pd.concat([by_model, overall]).sort_index(level="rows", sort_remaining=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=5, help="random splits of each case (default: %(default)s)")
    parser.add_argument("--out", help="also write every split's NLL to this CSV file")
    flags = parser.parse_args()
    with warnings.catch_warnings(action="ignore", category=cj.CalibrationWarning), threadpool_limits(1):
        results = measure(flags.draws)
    if flags.out:
        results.to_csv(flags.out, index=False)
    print(summarise(results).round(2))


if __name__ == "__main__":
    main()
