"""The code that episodes-3 came from. Its manifest has this file's digest."""

import jax.numpy as jnp
import numpyro
from stored_examples import drift


def drift_with_arrays(world):
    """Two arrays that are large enough to be compressed: the first is shuffled, and the second is not."""
    numpyro.deterministic("counts", jnp.arange(3 * 1024).reshape(3, -1))
    numpyro.deterministic("runs", jnp.tile(jnp.repeat(jnp.arange(100) * 12_345_679, 51), (7, 1)))
    drift(world)
