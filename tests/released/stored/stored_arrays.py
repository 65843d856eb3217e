"""The code that episodes-3 came from. Its manifest has this file's digest."""

import jax.numpy as jnp
import numpyro
from stored_examples import drift


def drift_with_arrays(world):
    """Two arrays that are large enough to be compressed: the first is shuffled, and the second is not."""
    numpyro.deterministic("counts", jnp.arange(3 * 1024).reshape(3, -1))
    numpyro.deterministic(
        "speckles", jnp.array([0.1, 0.23, 7.7])[jnp.arange(35_700).reshape(7, -1) ** 2 % 97 % 3]
    )
    drift(world)
