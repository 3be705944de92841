"""Pools, all in log space, where float32 probabilities near 0 and 1 survive."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from calib_jax._core.backend import by_backend
from calib_jax._core.checks import as_logits, check_count
from calib_jax._core.frozen import is_builtin, register, static
from calib_jax._core.guard import logits_from, on_logits
from calib_jax._core.numerics import finite, is_log_of_zero
from calib_jax._core.types import Array, ArrayLike
from calib_jax.base import Pool

_MEMBERS = "K, ..., C"


def mean_pool(logits: ArrayLike) -> Array:
    """The mean of the members' probabilities, from [K, ..., C] to [..., C]. It is less confident than they are.

    Returns:
        Log-probabilities [..., C], for logits [K, ..., C].

    Examples:
        >>> members = jnp.array([[[2.0, -1.0]], [[-2.0, -3.0]]])
        >>> print(jnp.exp(cj.ensembles.mean_pool(members)).round(2), jnp.exp(cj.ensembles.logit_pool(members)).round(2))
        [[0.84 0.16]] [[0.88 0.12]]
    """
    return on_logits(_trimmed, logits, members=True, trim=0)


def logit_pool(logits: ArrayLike) -> Array:
    """The mean of the members' logits, normalised: the pool of Hekler et al.

    One member's zero probability rules a class out. Where that rules out every class, the classes with the
    fewest zeros remain.

    Returns:
        Log-probabilities [..., C], for logits [K, ..., C].

    Examples:
        >>> jnp.exp(cj.ensembles.logit_pool([[3.0, 0.0], [0.0, 3.0]])).tolist()
        [0.5, 0.5]
    """
    return on_logits(weighted_logit_mean, logits, None, members=True)


def median_pool(logits: ArrayLike) -> Array:
    """Each class's median probability, normalised. A row whose medians are all 0 gets the mean instead.

    Returns:
        Log-probabilities [..., C], for logits [K, ..., C].

    Examples:
        >>> print(np.exp(cj.ensembles.median_pool(cj.from_binary_probs([0.1, 0.7, 0.8]))).round(2))
        [0.3 0.7]
    """
    logits = as_logits(logits, _MEMBERS)
    return trimmed_pool(logits, trim=(len(logits) - 1) // 2)


def trimmed_pool(logits: ArrayLike, *, trim: int) -> Array:
    """Each class's mean probability without its `trim` lowest and `trim` highest members, normalised.

    To hand it to a fit, use `functools.partial(trimmed_pool, trim=...)`.

    Returns:
        Log-probabilities [..., C], for logits [K, ..., C].

    Examples:
        >>> print(np.exp(cj.ensembles.trimmed_pool(cj.from_binary_probs([0.0, 0.6, 0.8, 0.9]), trim=1)).round(2))
        [0.3 0.7]
    """
    logits = as_logits(logits, _MEMBERS)
    check_count("trim", trim, least=0)
    if 2 * trim >= len(logits):
        raise ValueError(f"trim must be less than half of the {len(logits)} members, got {trim}.")
    return on_logits(_trimmed, logits, members=True, trim=trim)


def _trimmed(logits: Array, *, trim: int) -> Array:
    log_probs = finite(jax.nn.log_softmax(logits))
    pooled = jax.nn.logsumexp(log_probs, axis=0)
    if trim:
        middle = jax.nn.logsumexp(_sorted(log_probs)[trim:-trim], axis=0)
        pooled = jnp.where(is_log_of_zero(middle.max(axis=-1, keepdims=True)), pooled, middle)
    return jax.nn.log_softmax(jnp.where(is_log_of_zero(pooled), -jnp.inf, pooled))


def _sorted(members: Array) -> Array:
    sort = functools.partial(jnp.sort, axis=0)
    return sort(members) if len(members) > 64 else by_backend(members, cpu=_sorted_by_exchanges, accelerator=sort)


def _sorted_by_exchanges(members: Array) -> Array:
    """Odd-even transposition sort along the first axis: for a few dozen members, far faster than XLA's CPU sort."""

    def exchange(x: Array, first: int) -> Array:
        last = first + (len(x) - first) // 2 * 2
        a, b = x[first:last:2], x[first + 1 : last : 2]
        pairs = jnp.stack([jnp.minimum(a, b), jnp.maximum(a, b)], axis=1).reshape(last - first, *x.shape[1:])
        return jnp.concatenate([x[:first], pairs, x[last:]])

    return jax.lax.fori_loop(0, (len(members) + 1) // 2, lambda _, x: exchange(exchange(x, 0), 1), members)


def weighted_logit_mean(logits: Array, weights: Array | None) -> Array:
    """`weights` [K] sum to 1, and None stands for equal ones."""
    shares = 1 / len(logits) if weights is None else jnp.expand_dims(weights, tuple(range(1, logits.ndim)))
    zero = logits == -jnp.inf
    vetoes = (zero & (shares > 0)).sum(axis=0)
    mean = jnp.sum(shares * jnp.where(zero, 0, jax.nn.log_softmax(logits)), axis=0)
    return jax.nn.log_softmax(jnp.where(vetoes > vetoes.min(axis=-1, keepdims=True), -jnp.inf, mean))


_BY_NAME: dict[str, Any] = {
    "mean": mean_pool,
    "median": median_pool,
    "logit": logit_pool,
    "trimmed": trimmed_pool,
}


@register("pool")
class NamedPool:
    """One of our pools as a value, so that it can be saved and equal pools share a compilation."""

    name: str = static()
    trim: int | None = static(default=None)

    def __call__(self, logits: Array) -> Array:
        return _BY_NAME[self.name](logits, **({} if self.trim is None else {"trim": self.trim}))

    def _is_sound(self) -> bool:
        return self.name in _BY_NAME and (self.name == "trimmed") == isinstance(self.trim, int)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NamedPool) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.name, self.trim))


def pooled(pool: Pool, logits: Array) -> Array:
    """Log-probabilities [..., C] from [K, ..., C], whether a user's pool returns those, logits or probabilities."""
    result = logits_from(pool, logits, members=True)
    return result if is_builtin(pool) else jax.nn.log_softmax(result)


def by_value(pool: Pool) -> Pool:
    if not callable(pool):
        raise TypeError(f"pool must be a function such as calib_jax.ensembles.mean_pool, got {pool!r}.")
    if pool is trimmed_pool:
        raise TypeError("pool needs its trim: pass functools.partial(trimmed_pool, trim=1).")
    if isinstance(pool, functools.partial) and pool.func is trimmed_pool and "trim" in pool.keywords:
        check_count("trim", pool.keywords["trim"], least=0)
        return NamedPool("trimmed", int(pool.keywords["trim"]))
    return next((NamedPool(name) for name, function in _BY_NAME.items() if function is pool), pool)
