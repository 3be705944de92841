"""The figures of the README and of concepts.md, from scikit-learn's digits and from simulations."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
import skimage
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, ScalarFormatter
from scipy.special import softmax
from scipy.stats import norm
from sklearn.datasets import load_digits
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import calib_jax as cj

CLAIMED, OBSERVED, GAP = "#d55e00", "#0072b2", "#f6cfb3"
STYLE: Any = {"axes.spines.top": False, "axes.spines.right": False, "font.size": 10, "legend.frameon": False}
PERCENT = partial(PercentFormatter, 1, decimals=0)
HOME_NOISE = 0.3


def panels(count: int, width: float, height: float, **options: Any) -> tuple[Figure, Any]:
    return plt.subplots(1, count, figsize=(width, height), layout="constrained", **options)


def before_after() -> Figure:
    """It runs the README's first example, so that the two cannot drift apart."""
    example: dict[str, Any] = {}
    exec(re.findall(r"(?s)```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text())[0], example)
    figure, axes = panels(2, 8.4, 3, sharey=True)
    for ax, name in zip(axes, ("before", "after"), strict=True):
        logits = np.asarray(example[name])
        groups = np.array_split(np.argsort(-np.asarray(cj.uncertainty.unfamiliarity(logits, score="confidence"))), 8)
        confidence, is_right = softmax(logits, axis=1).max(axis=1), logits.argmax(axis=1) == example["truth"]
        claimed, observed = ([values[group].mean() for group in groups] for values in (confidence, is_right))
        ax.fill_between(range(8), claimed, observed, color=GAP, linewidth=0)
        ax.plot(claimed, "o-", color=CLAIMED, label="how sure the model is")
        ax.plot(observed, "s-", color=OBSERVED, label="how often it is right")
        ax.set(title=f"{name.capitalize()} calibration", ylim=(0.2, 1.04), xlabel="Test digits, in eight equal groups")
        ax.set_xticks([0, 7], ["least\nsure", "most\nsure"])
        ax.yaxis.set_major_formatter(PERCENT())
    axes[0].legend(loc="lower right")
    return figure


def noisy_digits() -> tuple[Callable[[float], np.ndarray], np.ndarray]:
    """A calibrated classifier's test logits at any level of noise, and their labels. Each digit is used ten times."""
    rng = np.random.default_rng(0)
    pixels, labels = load_digits(return_X_y=True)
    train, validation, test = np.split(rng.permutation(len(labels)), [300, 800])
    validation, test = validation.repeat(10), test.repeat(10)

    def noisy(rows: np.ndarray, noise: float) -> np.ndarray:
        return pixels[rows] / 16 + rng.normal(0, noise, pixels[rows].shape)

    logits_of = LinearDiscriminantAnalysis().fit(noisy(train, HOME_NOISE), labels[train]).decision_function
    calibrator = cj.calibrators.fit_temperature(logits_of(noisy(validation, HOME_NOISE)), labels[validation])
    return lambda noise: np.asarray(calibrator(logits_of(noisy(test, noise)))), labels[test]


def calibration() -> Figure:
    logits_at, labels = noisy_digits()
    calibrated = logits_at(HOME_NOISE)
    figure, axes = panels(3, 8.4, 3.2, sharey=True)
    factors = {"Over-confident": 2.5, "Calibrated": 1, "Under-confident": 0.6}
    for ax, (title, factor) in zip(axes, factors.items(), strict=True):
        logits = factor * calibrated
        bins = jax.device_get(cj.metrics.reliability(logits, labels, num_bins=10))
        shown = bins.count >= 30
        middles, accuracy = (np.arange(10)[shown] + 0.5) / 10, bins.accuracy[shown]
        ax.bar(middles, accuracy, 0.09, color=OBSERVED, label="accuracy")
        gaps = bins.confidence[shown] - accuracy
        ax.bar(middles, gaps, 0.09, accuracy, color=(GAP, 0.45), edgecolor=CLAIMED, hatch="////", label="gap")
        ax.plot([0, 1], [0, 1], "--", color="black", linewidth=1)
        ece, nll = cj.metrics.ece(logits, labels, num_bins=10), cj.metrics.nll(logits, labels)
        ax.set(title=f"{title}\nECE {ece:.2f}, NLL {nll:.2f}", xlabel="Confidence", xlim=(0, 1), ylim=(0, 1))
        ax.xaxis.set_major_formatter(PERCENT())
        ax.yaxis.set_major_formatter(PERCENT())
    axes[0].set_ylabel("Accuracy")
    axes[0].legend(loc="upper left")
    return figure


def ece_floor() -> Figure:
    logits = np.random.default_rng(0).permutation(noisy_digits()[0](HOME_NOISE))
    sizes = [50, 200, 1000, 5000]
    floors = [float(cj.uncertainty.ece_floor(logits[:size])) for size in sizes]
    figure, ax = panels(1, 5, 2.6)
    ax.plot(sizes, floors, "o-", color=OBSERVED)
    for size, floor in zip(sizes, floors, strict=True):
        ax.annotate(f"{floor:.3f}", (size, floor), xytext=(4, 6), textcoords="offset points")
    ax.set(xscale="log", xticks=sizes, xlabel="Test cases", ylabel="ECE of a perfect model", ylim=(0, 1.2 * floors[0]))
    ax.xaxis.set_major_formatter(ScalarFormatter())
    ax.minorticks_off()
    return figure


def views() -> Figure:
    image = skimage.transform.resize(skimage.data.chelsea()[:, 80:380], (128, 128)).astype(np.float32)
    copies = {"original": image} | {str(view): view(jax.random.key(0), image) for view in cj.augment.flips_and_shifts()}
    figure, axes = panels(len(copies), 8.4, 1.95)
    for ax, (title, copy) in zip(axes, copies.items(), strict=True):
        ax.imshow(copy)
        ax.set_title(title, fontsize=10)
        ax.set_axis_off()
    return figure


def pool() -> Figure:
    members = np.array([[0.9, 0.05, 0.05], [0.8, 0.15, 0.05], [0.1, 0.85, 0.05]])
    pooled = np.exp(cj.ensembles.mean_pool(np.log(members)[:, None]))[0]
    figure, axes = panels(4, 8.4, 2.1, sharey=True)
    titles = ["Member 1", "Member 2", "Member 3", "Their pool"]
    for ax, title, probs in zip(axes, titles, [*members, pooled], strict=True):
        ax.bar_label(ax.bar(["cat", "dog", "fox"], probs, color=CLAIMED if probs is pooled else OBSERVED), fmt="{:.0%}")
        ax.set(title=title, ylim=(0, 1.05), yticks=[])
    axes[0].set_ylabel("Probability")
    return figure


def shift() -> Figure:
    logits_at, labels = noisy_digits()
    levels = np.linspace(HOME_NOISE, 3 * HOME_NOISE, 5)
    each = [logits_at(noise) for noise in levels]
    claimed = [np.exp(logits).max(axis=1).mean() for logits in each]
    observed = [np.mean(logits.argmax(axis=1) == labels) for logits in each]
    figure, ax = panels(1, 5, 2.8)
    ax.fill_between(levels / HOME_NOISE, claimed, observed, color=GAP, linewidth=0)
    ax.plot(levels / HOME_NOISE, claimed, "o-", color=CLAIMED, label="mean confidence")
    ax.plot(levels / HOME_NOISE, observed, "s-", color=OBSERVED, label="accuracy")
    ax.set(xlabel="Noise, as a multiple of that in the validation set", ylim=(0, 1), xticks=[1, 2, 3])
    ax.yaxis.set_major_formatter(PERCENT())
    ax.legend(loc="lower left")
    return figure


def guarantee() -> Figure:
    """Log-odds are normal around +1 for positives and -1 for negatives, so a rule's long-run result is known."""
    labels = np.arange(400) % 2
    log_odds = np.random.default_rng(0).normal(2 * labels - 1, 1, (2000, 400))
    logits = cj.from_binary_logits(log_odds)
    triages = jax.vmap(lambda rows: cj.referral.certify_triage(rows, labels, positive=1, min_sensitivity=0.9))(logits)
    # Evenly spaced quantiles of the positives stand for all cases, as the two classes mirror each other.
    population = cj.from_binary_logits(norm.ppf((np.arange(4000) + 0.5) / 4000, loc=1))
    coverage = jax.vmap(lambda rows: cj.conformal.fit(rows, labels, alpha=0.1)(population)[:, 1].mean())(logits)
    results = {
        "Threshold without a margin": ("sensitivity", norm.sf(np.quantile(log_odds[:, 1::2], 0.1, axis=1), loc=1)),
        "Certified triage": ("sensitivity", norm.sf(jax.scipy.special.logit(triages.rule_out_below), loc=1)),
        "Conformal sets": ("coverage", np.asarray(coverage)),
    }
    figure, axes = panels(3, 8.4, 2.7, sharey=True)
    for ax, (title, (measure, values)) in zip(axes, results.items(), strict=True):
        short = values < 0.9
        edges = np.linspace(0.8, 1, 41)
        ax.hist([values[short], values[~short]], edges, stacked=True, color=[CLAIMED, OBSERVED])
        ax.axvline(0.9, color="black", linestyle="--", linewidth=1)
        ax.set(title=f"{title}\n{short.mean():.0%} of fits are below 90%", xlabel=f"Long-run {measure}", yticks=[])
        ax.xaxis.set_major_formatter(PERCENT())
    axes[0].set_ylabel("Validation sets")
    return figure


def draw_all(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    with plt.rc_context(STYLE):
        for draw in (before_after, calibration, ece_floor, views, pool, shift, guarantee):
            draw().savefig(folder / f"{draw.__name__.replace('_', '-')}.png", dpi=100)
