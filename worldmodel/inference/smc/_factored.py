"""How a filter with a lag keeps the spread of a body that is hidden.

Resampling for the bodies in view soon leaves all particles with one ancestor, and so with one guess of a hidden
body, which a lag cannot move. So the belief before a step is taken to be the product of the bodies' marginals, as in
Ng, Peshkin and Pfeffer (2002), "Factored particles for scalable monitoring". After the step, each body of each
particle is offered the state and noise that it had in another particle before the step. That is an independence
proposal from this belief, so it is accepted by the ratio of the step's likelihoods.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ._space import Points, Space
from ._target import Particle


class Donors(NamedTuple):
    """The particles before their newest step was scored, and how many bodies have been offered them since."""

    points: Points
    anchor: list[Array]
    offered: Array

    @staticmethod
    def of(particles: Particle) -> "Donors":
        return Donors(particles.point, particles.anchor, jnp.zeros((), int))


def count_bodies(space: Space, particles: Particle) -> int:
    """How many rotations or poses the episode's state holds, if there are several and each has noise in the step."""
    counts = {leaf.shape[1] for leaf in particles.anchor if leaf.shape[2:] in ((4,), (7,))}
    noisy = {len(table) for table in space.items if (space.age[table] >= 0).any()}
    return max((counts & noisy) - {1}, default=0)


def with_donated_body(
    key: Array, space: Space, particles: Particle, donors: Donors
) -> tuple[Points, list[Array]]:
    """Each particle's point and anchor, with the next body's share of them from a donor."""
    bodies = count_bodies(space, particles)
    body, chosen = donors.offered % bodies, jax.random.permutation(key, len(particles.point))
    table = next(table for table in space.items if len(table) == bodies)
    masks = np.array([np.isin(np.arange(space.size), at) & (space.age >= 0) for at in table])

    def donate(own: Array, theirs: Array) -> Array:
        return own.at[:, body].set(theirs[chosen, body]) if own.shape[1:2] == (bodies,) else own

    points = jnp.where(jnp.asarray(masks)[body][None], donors.points[chosen], particles.point)
    return points, list(map(donate, particles.anchor, donors.anchor))
