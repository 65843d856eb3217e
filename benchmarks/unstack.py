"""Unstacking 10,000 samples of 10 leaves, against indexing the device arrays."""

import time

import jax
import numpy as np

import worldmodel as wm

SAMPLES = 10_000


def by_indexing(tree):
    return [{name: leaf[index] for name, leaf in tree.items()} for index in range(SAMPLES)]


def timed(unstack, seed):
    """On fresh arrays each time, since JAX keeps the host copy of one that it has transferred."""
    keys = jax.random.split(jax.random.key(seed), 10)
    tree = jax.block_until_ready(
        {f"leaf {i}": jax.random.normal(key, (SAMPLES, 20, 3)) for i, key in enumerate(keys)}
    )
    tree["leaf 0"][0].block_until_ready()  # compiles the indexing
    start = time.perf_counter()
    samples = unstack(tree)
    return time.perf_counter() - start, samples[-1]["leaf 9"]


if __name__ == "__main__":
    (ours, last), (theirs, expected) = (
        [*zip(*(timed(f, seed) for seed in range(3)), strict=True)] for f in (wm.unstack, by_indexing)
    )
    np.testing.assert_array_equal(last, expected)
    ours, theirs = np.median(ours), np.median(theirs)
    print(f"unstack {ours:.3f} s, indexing {theirs:.2f} s: {theirs / ours:.0f}× faster")
