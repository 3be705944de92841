"""A small training problem. As a script, it runs in the other processes that some tests start."""

import dataclasses
import os
import signal
import sys

import flax.linen as nn
import jax
import numpy as np

import calib_jax as cj

LABELS = np.arange(45) % 3
IMAGES = (np.random.default_rng(0).random((45, 8, 8, 3)) * 100 + 150 * np.eye(3)[LABELS][:, None, None]).astype(
    np.uint8
)
RECIPE = cj.training.Recipe(epochs=4, batch_size=15, augment=cj.augment.CropAndFlip(pad=1))
STORED = dataclasses.replace(RECIPE, mixup=1.0)  # that of samples/checkpoint_v1


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(not train, name="norm")(nn.Conv(4, (3, 3), use_bias=False, name="conv")(x))
        return nn.Dense(3, name="head")(nn.relu(x).mean(axis=(1, 2)))


def train(images=IMAGES, recipe=RECIPE, **options):
    return cj.training.train_ensemble(jax.random.key(0), Net(), images, LABELS, recipe, **{"num_members": 3} | options)


def logits(variables, **options):
    predict = cj.parallel.ensemble_predictor(Net().apply, variables, **options)
    return cj.tta.view_logits(
        jax.random.key(1), predict, IMAGES, views=cj.augment.flips(), batch_size=18, mesh=options.get("mesh")
    )


class Fatal:
    """Images that kill the process partway through the second member."""

    shape, dtype, reads = IMAGES.shape, IMAGES.dtype, 0

    def __getitem__(self, rows):
        self.reads += 1
        if self.reads == 25:
            os.kill(os.getpid(), signal.SIGKILL)
        return IMAGES[rows]


def on_meshes(out, shapes):
    results = {}
    for members, strategy in shapes:
        mesh = cj.parallel.make_mesh(members)
        variables = train(mesh=mesh, strategy=strategy, checkpoint_dir=f"{out}/{members}")
        results[f"{dict(mesh.shape)}"] = logits(variables, mesh=mesh, strategy=strategy)

    # The weights may lie spread over the devices of all processes.
    layout = jax.NamedSharding(cj.parallel.make_mesh(2), jax.P("members"))
    pair = jax.tree.map(lambda x: np.asarray(x[:2]), variables)
    spread = jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, layout, x.__getitem__), pair)
    for options in ({}, {"mesh": mesh}):
        np.testing.assert_allclose(logits(spread, **options), results[f"{dict(mesh.shape)}"][:, :2], atol=1e-4)

    def totals(z, y, w):
        return cj.metrics.Totals.empty(3).update(z, y, weights=w).merge_across(mesh.axis_names)

    rows = np.arange(48) % 45
    last = np.asarray(results[f"{dict(mesh.shape)}"])[0, 0]
    sharding = jax.NamedSharding(mesh, jax.P(mesh.axis_names))
    parts = [
        jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
        for x in (last[rows], LABELS[rows], np.arange(48) < 45)
    ]
    merged = jax.jit(jax.shard_map(totals, mesh=mesh, in_specs=sharding.spec, out_specs=jax.P()))(*parts)
    merged = jax.device_get(merged)
    if jax.process_index() == 0:
        np.savez(f"{out}/results.npz", count=merged.count(), nll=merged.compute()["nll"], **results)


if __name__ == "__main__":
    job, folder, *cluster = sys.argv[1:]
    if job == "die":
        train(Fatal(), checkpoint_dir=folder, checkpoint_seconds=0)
    elif job == "devices":
        on_meshes(folder, [(4, "loop"), (2, "vmap"), (1, "loop")])
    else:
        jax.distributed.initialize(
            cluster[0], 2, int(cluster[1]), coordinator_bind_address=cluster[0], cluster_detection_method="deactivate"
        )
        on_meshes(folder, [(int(cluster[2]), "loop")])
