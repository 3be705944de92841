"""A melanoma model from Vienna at other sites: as fitted, and after each kind of update."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import calib_jax as cj
from calib_jax.predictions import Predictions

SITES = ("vienna_test", "queensland", "slides")
LABELS, DRAWS = 50, 100


def figures(log_probs: Any, site: Predictions, rows: Any = slice(None)) -> dict[str, float]:
    log_probs, labels, mel = np.asarray(log_probs)[rows], np.asarray(site.labels)[rows], site.positive[0]
    return {
        "O/E": (labels == mel).sum() / np.exp(log_probs[:, mel]).sum(),
        "NLL": -log_probs[np.arange(len(labels)), labels].mean(),
    }


def from_labels(model: Any, site: Predictions, seed: int) -> dict[str, float]:
    """One image each of random lesions is labelled, and the other lesions are scored."""
    lesions = pd.Series(site.columns["lesion_id"].tolist())
    rows = lesions.sample(frac=1, random_state=seed).drop_duplicates().index[:LABELS].to_numpy()
    few = dataclasses.replace(site, logits=site.logits[rows], labels=np.asarray(site.labels)[rows], columns={})
    others = ~lesions.isin(lesions[rows]).to_numpy()
    found = figures(cj.predictions.update(model, few)(site.logits), site, others)
    return found | {"worse": found["NLL"] > figures(model(site.logits), site, others)["NLL"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help=f"holds vienna_val.csv, and {', '.join(SITES)} likewise")
    folder = parser.parse_args().folder
    validation = cj.predictions.read(folder / "vienna_val.csv", positive="mel")
    model, _ = cj.predictions.fit(validation, min_sensitivity=0.95, group="lesion_id")
    for name in SITES:
        site = cj.predictions.read(folder / f"{name}.csv", model=model)
        unlabelled = dataclasses.replace(site, labels=None)
        prevalence = float(np.isin(np.asarray(site.labels), site.positive).mean())
        rows = {
            "uncalibrated": figures(site.logits, site),
            "as fitted": figures(model(site.logits), site),
            "prevalence": figures(cj.predictions.update(model, unlabelled, prevalence=prevalence)(site.logits), site),
            f"{LABELS} labels": pd.DataFrame(from_labels(model, site, seed) for seed in range(DRAWS)).mean().to_dict(),
        }
        print(f"\n{name}, prevalence {prevalence:.1%}\n{pd.DataFrame(rows).T.round(3)}", flush=True)


if __name__ == "__main__":
    main()
