"""The pools, from [K, ..., C] to [..., C], for any K."""

from typing import Any

import numpy as np

from calib_jax._shipping.onnx.graph import Tensor, where
from calib_jax._shipping.onnx.numerics import finite, is_log_of_zero, log_softmax, logsumexp
from calib_jax.ensembles._pools import NamedPool


def named_pool(pool: NamedPool, logits: Tensor) -> Tensor:
    members = logits.size(0)
    if pool.name == "logit":
        return weighted_logit_mean(logits, 1 / members.astype(np.float64))
    log_probs = finite(log_softmax(logits))
    pooled = logsumexp(log_probs, 0)
    if pool.name != "mean":
        trim = (members - 1) / 2 if pool.name == "median" else members.alike([pool.trim])  # a division of integers
        middle = logsumexp(log_probs.sorted(0).op("Slice", trim, (members - trim).at_least(trim + 1), [0]), 0)
        pooled = where(members > 2 * trim, where(is_log_of_zero(middle.max()), pooled, middle), np.nan)
    return log_softmax(where(is_log_of_zero(pooled), -np.inf, pooled).rounded()).squeeze(0)


def weighted_logit_mean(logits: Tensor, shares: Any) -> Tensor:
    """`shares` are above 0, and line up with the first axis."""
    zero = logits.equals(-np.inf)
    vetoes, mean = zero.sum(0), (where(zero, 0, log_softmax(logits)) * shares).sum(0).rounded()
    return log_softmax(where(vetoes > vetoes.min(), -np.inf, mean)).squeeze(0)
