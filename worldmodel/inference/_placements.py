"""Which of the rendered bodies each latent pose places. It is found by comparing a few draws."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._geometry.symmetry import Symmetry
from .._runtime.chunks import ChunkedMap
from ._conditioning import Data
from ._problem import Problem

DRAWS = 4
MOST_MISMATCH = 0.05  # a turn of 25°, or a shift of five radii


def bodies_placed(
    latent: Float[Array, "draws poses 7"],
    drawn: Float[Array, "draws bodies 7"],
    radii: Float[Array, "draws bodies"],
) -> Int[Array, " poses"]:
    """The index of each pose's body, or -1 if none was drawn near it."""
    distance = jnp.linalg.norm(latent[:, :, None, :3] - drawn[:, None, :, :3], axis=-1)
    turn = 1 - (latent[:, :, None, 3:] * drawn[:, None, :, 3:]).sum(axis=-1) ** 2
    # `World.separate` may have lifted a body, but it does not turn it.
    mismatch = 0.01 * (distance / radii[:, None]).min(axis=0) + turn.mean(axis=0)
    return jnp.where(mismatch.min(axis=1) < MOST_MISMATCH, mismatch.argmin(axis=1), -1)


def symmetries_of(problem: Problem) -> dict[str, list[Symmetry]]:
    """For each pose of each latent site, the symmetry of the body that it places in the first frame."""
    structure, known = problem._structure, []
    sites = [site for site in (*structure.static, *structure.per_step) if site.kind == "pose"]

    def first_frame(key: Array, data: Data) -> tuple[Array, ...]:
        blank = {
            site.name: jnp.zeros(site.shape, site.dtype) for site in (*structure.static, *structure.per_step)
        }
        scorer, rollout = structure.start(data, blank, key, redraw=(redraw := dict.fromkeys(blank, True)))
        values, view = scorer.values, scorer.view
        if rollout is not None:
            state = structure.model.state(rollout.carry)
            scorer, _ = structure.step(rollout, state, jnp.array(0), blank, {}, key, redraw=redraw)
            values, view = values | scorer.values, view or scorer.view
        if view is None:
            return ()
        known.extend(view.symmetries)
        return jnp.concatenate([values[site.name].reshape(-1, 7) for site in sites]), view.poses, view.radii

    seen = sites and ChunkedMap(first_frame)(jax.random.split(jax.random.key(0), DRAWS), problem._data)
    bodies = np.asarray(bodies_placed(*seen)) if seen else np.full(sum(site.size // 7 for site in sites), -1)
    found = (known[body] if body >= 0 else Symmetry() for body in bodies)
    return {site.name: [next(found) for _ in range(site.size // 7)] for site in sites}
