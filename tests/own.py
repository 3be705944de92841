"""What a user might write, from public names alone."""

import jax
import jax.numpy as jnp

import calib_jax as cj


@cj.register("tests.flattening")
class Flattening(cj.Calibrator):
    share: jax.Array
    num_classes: int = cj.static()

    def apply(self, logits):
        return jnp.log((1 - self.share) * jax.nn.softmax(logits) + self.share / self.num_classes)


@cj.guarded
def fit_flattening(logits, labels, *, weights):
    return Flattening(cj.metrics.signed_ece(logits, labels, weights=weights).clip(1e-6), logits.shape[-1])


@cj.register("tests.shortlist")
class Shortlist:
    lowest: jax.Array
    rows: jax.Array

    def sets(self, logits):
        return jax.nn.softmax(logits) >= self.lowest


@cj.guarded
def fit_shortlist(logits, *, weights, share=0.5):
    """Needs no labels, and returns a rule that makes sets."""
    return Shortlist(share * jnp.average(jax.nn.softmax(logits).max(axis=-1), weights=weights), (weights > 0).sum())


def softest_pool(logits):
    return jax.nn.log_softmax(jax.nn.logsumexp(-jax.nn.log_softmax(logits), axis=0) * -1)
