import numpy as np
import pytest

from experiments.shift.remedies import fit_on_perturbed, matched_to_atc
from support import best_temperature, nll, probs, synthetic


def test_atc_matches_confidence_to_the_share_above_its_threshold():
    validation, labels = synthetic(rows=1000)
    wrong = (validation.argmax(axis=1) != labels).sum()
    threshold = np.sort(probs(validation).max(axis=1))[wrong]
    for new in (validation, 0.7 * synthetic(1, rows=1000)[0]):
        matched, share = matched_to_atc(new, validation, labels), (probs(new).max(axis=1) >= threshold).mean()
        assert probs(matched).max(axis=1).mean() == pytest.approx(share, abs=2e-3)
        assert (matched.argmax(axis=1) == new.argmax(axis=1)).all()


def test_perturbed_levels_are_chosen_evenly_by_accuracy():
    labels, accuracies = np.zeros(12, np.int32), np.array([12, 12, 12, 9, 6, 3])
    logits = 3 * np.eye(4, dtype=np.float32)[(np.arange(12) >= accuracies[:, None]).astype(int)]
    evenly = np.concatenate(logits[[0, 0, 3, 3, 3, 4, 4, 4, 5, 5]])
    expected = best_temperature(lambda temperature: nll(evenly / temperature, np.zeros(120, int)))
    assert fit_on_perturbed(logits, labels).temperature == pytest.approx(expected, rel=1e-3)
