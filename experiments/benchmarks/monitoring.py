"""How soon the monitor finds a rise in errors, beside MAPIE's; its false alarms; and its speed."""

import argparse
import time

import numpy as np

import calib_jax as cj

_LIMIT, _LENGTH, _CHANGE = 0.05, 8000, 2000
_RISES = {"10% from the start": (0.1, 0.1), "4%, then 10%": (0.04, 0.1), "4%, then 15%": (0.04, 0.15)}


def errors(rates: np.ndarray, seed: int, rows_a_patient: int = 1) -> np.ndarray:
    """A patient's rows are all right or all wrong."""
    draws = np.random.default_rng(seed).random(len(rates) // rows_a_patient).repeat(rows_a_patient)
    return (draws < rates).astype(np.int32)


def ours(start: cj.Monitor, wrong: np.ndarray, groups: np.ndarray | None = None) -> float:
    """The case at which the alarm is raised. Every case has the same score, and is accepted."""
    log_probs = np.log(np.array([[1 - _LIMIT, _LIMIT]], np.float32)).repeat(len(wrong), 0)
    return start.update(log_probs, wrong, groups=groups).raised_at or np.inf


def mapie(wrong: np.ndarray) -> float:
    """It gives half of its level to a reference set, which is not used here, so it is asked for twice ours."""
    from mapie.exchangeability_testing import RiskMonitoring

    monitor = RiskMonitoring("accuracy", test_level=0.1, threshold=_LIMIT, warn=False)
    crossed = monitor.update(wrong, 0 * wrong).online_risk_lower_bound_sequence_history > _LIMIT
    return crossed.argmax() + 1 if crossed.any() else np.inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=40, help="for each rise (default: %(default)s)")
    streams = parser.parse_args().streams
    start = cj.Monitor.start(cj.referral.certify([[3.0, 0.0]] * 200, [0] * 200, max_risk=_LIMIT))
    for name, (before, after) in _RISES.items():
        rates, change = np.where(np.arange(_LENGTH) < _CHANGE, before, after), _CHANGE * (before != after)
        found = [(ours(start, wrong), mapie(wrong)) for wrong in (errors(rates, seed) for seed in range(streams))]
        print(
            f"{name}: median cases until the alarm, ours and MAPIE's: {np.median(found, axis=0) - change}", flush=True
        )
    at_the_limit = np.full(10_000, _LIMIT)
    for each in (1, 5):
        for groups in [None] + [np.arange(10_000) // each] * (each > 1):
            alarms = [ours(start, errors(at_the_limit, seed, each), groups) < np.inf for seed in range(1000)]
            print(
                f"False alarms, {each} rows a patient, groups {groups is not None}: {np.mean(alarms):.1%}", flush=True
            )
    million, seconds = errors(np.full(10**6, 0.04), 0), []
    for _ in range(4):
        began = time.perf_counter()
        ours(start, million)
        seconds.append(time.perf_counter() - began)
    print(f"A million cases: {seconds[0]:.1f} s at first, then {np.median(seconds[1:]):.1f} s")


if __name__ == "__main__":
    main()
