"""The memory, time and accuracy of `fit_temperature_streamed`, on made-up logits of a language model's size."""

import argparse
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import calib_jax as cj
from experiments.benchmarks.worker import peak_megabytes


def batches(tokens: int, classes: int, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Over-confident logits, with about half of the tokens right."""
    rng = np.random.default_rng(0)
    for start in range(0, tokens, size):
        labels = rng.integers(classes, size=min(size, tokens - start), dtype=np.int32)
        logits = rng.standard_normal((len(labels), classes), np.float32)
        logits[np.arange(len(labels)), labels] += 4.2
        logits *= 6
        yield logits, labels
        del logits


def temperature_in_memory(tokens: int, classes: int, size: int) -> float:
    fill = jax.jit(lambda whole, part, start: jax.lax.dynamic_update_slice(whole, part, (start, 0)), donate_argnums=0)
    logits, labels = jnp.zeros((tokens, classes)), []
    for index, (part, part_labels) in enumerate(batches(tokens, classes, size)):
        logits = fill(logits, part, index * size).block_until_ready()
        labels.append(part_labels)
    return float(cj.calibrators.fit_temperature(logits, np.concatenate(labels)).temperature)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=12_000)
    parser.add_argument("--classes", type=int, default=50_000)
    parser.add_argument("--batch-size", type=int, default=500)
    flags = parser.parse_args()
    shape = flags.tokens, flags.classes, flags.batch_size

    start = time.process_time()
    for _ in batches(*shape):
        del _
    making = time.process_time() - start
    streamed = float(cj.calibrators.fit_temperature_streamed(batches(*shape)).temperature)
    seconds = time.process_time() - start - 2 * making
    print(f"Streamed: T = {streamed:.6f}, {seconds:.1f} s of CPU with compiling, peak {peak_megabytes():.0f} MB")
    whole = temperature_in_memory(*shape)
    print(f"In memory: T = {whole:.6f}, peak {peak_megabytes():.0f} MB. Difference: {abs(streamed / whole - 1):.4%}")


if __name__ == "__main__":
    main()
