"""A room with screens at known places and a ball at an unknown one, and what a depth image says about it.

`screens` is always an x, y and heading for each box, and `place` is the ball's x and y. With only those two
unknowns, a belief is held exactly, as the log probability of each cell of a grid.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

import worldmodel as wm
from worldmodel_renderers.shapes import Box, Sphere

CONFIDENCE = 0.95  # the ball is found once this much of the belief is within its radius of one cell
REDUNDANCY = 2.0  # the ball is never exactly in the middle of a cell
DRAWS = 64  # from the belief, to weigh a view with
BATCH = 256

method = partial(jax.jit, static_argnums=0)


class Room:
    def __init__(self, render: wm.Renderer, extent: float, cells: int, sigma: float, outliers: float) -> None:
        ball, *boxes = render.world.bodies
        self.sizes = np.array([box.shape.size for box in boxes if isinstance(box.shape, Box)])
        if not isinstance(ball.shape, Sphere) or not 0 < len(self.sizes) == len(boxes):
            raise ValueError("search needs bodies that are a sphere to find, and then at least one box")
        if not {"depth", "segmentation"} <= set(render.channels):
            raise ValueError(f"search needs the channels depth and segmentation, not {list(render.channels)}")
        self.render, self.world, self.extent = render, render.world, extent
        self.ball, self.radius = ball.name, ball.shape.radius
        self.sigma, self.noise = sigma, partial(wm.DepthNoise, sigma=sigma, outliers=outliers)
        axis, width = np.linspace(-extent, extent, cells, retstep=True)
        if width > self.radius:
            raise ValueError(
                f"{cells} cells are {width:.3g} m apart, which is more than the ball's radius: use more"
            )
        self.cell_width = float(width)
        self.cells = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)

    def scene(self, screens: Any, place: Any) -> wm.Scene:
        x, y, heading = jnp.concatenate([jnp.append(place, 0)[None], screens]).T
        z = np.append(self.radius, self.sizes[:, 2] / 2)
        turns = wm.pose.quaternion_from_rotation_vector(jnp.outer(heading, jnp.array([0, 0, 1])))
        return self.world.scene(wm.pose.make(jnp.stack([x, y, z], axis=1), turns))

    def prior(self) -> wm.Scene:
        reach = np.tile([self.extent, self.extent, np.pi], (len(self.sizes), 1))
        screens = numpyro.sample("screens", dist.Uniform(-reach, reach).to_event(2))
        place = numpyro.sample("place", dist.Uniform(-self.extent, self.extent).expand([2]).to_event(1))
        return self.scene(screens, place)

    def with_ball_hidden(self, key: Array) -> Iterator[dict[str, Any]]:
        """Records of the prior in which the ball touches no screen, and the first view shows none of it."""
        visibility, prior = wm.queries.visibility(self.render, self.ball), self.prior
        for batch in itertools.count():
            records = wm.unstack(wm.simulate(prior, jax.random.split(jax.random.fold_in(key, batch), BATCH)))
            hidden = [r for r in records if visibility(r) == 0 and self.has_space(r, r["place"])]
            if not hidden:
                raise ValueError(f"the ball was hidden in none of {BATCH} scenes: enlarge the boxes")
            yield from hidden

    @method
    def has_space(self, record: dict[str, Any], place: Array, slack: float = 0.0) -> Array:
        path = jnp.append(place, self.radius)[None]
        return wm.queries.clearance(self.world, path, self.radius, ignore=self.ball)(record) > -slack

    @method
    def first_belief(self, record: dict[str, Any]) -> Array:
        """The ball may be in any cell that has room for it somewhere, if not at its middle."""
        fits = jax.vmap(self.has_space, (None, 0, None))(record, self.cells, self.cell_width / 2**0.5)
        return jnp.log(fits / fits.sum())

    @method
    def depth(self, screens: Array, place: Array, view: Array) -> Any:
        return self.render(self.scene(screens, place), view).depth

    @method
    def look(self, screens: Array, place: Array, view: Array, key: Array) -> Array:
        return self.noise(self.depth(screens, place, view)).sample(key)

    @method
    def update(self, screens: Array, belief: Array, view: Array, seen: Array) -> Array:
        """Bayes' rule."""

        def likelihood(place: Array) -> Array:
            return self.noise(self.depth(screens, place, view), redundancy=REDUNDANCY).log_prob(seen)

        return jax.nn.log_softmax(belief + jax.lax.map(likelihood, self.cells, batch_size=BATCH))

    @method
    def information(self, screens: Array, belief: Array, views: Array, key: Array) -> Array:
        """What each view is expected to tell of the ball's place, in nats.

        This is a lower bound on their mutual information. It comes from the Bhattacharyya distances between the
        images that draws from the belief predict, under the normal part of the noise.
        """
        places = self.draw(belief, key, DRAWS)

        def of_view(view: Array) -> Array:
            depths = jax.vmap(self.depth, (None, 0, None))(screens, places, view)
            images = (depths - depths[:1]).reshape(DRAWS, -1) / self.sigma
            products = images @ images.T
            squares = jnp.diag(products)
            distances = jnp.maximum(squares[:, None] + squares[None] - 2 * products, 0) / 8
            return -jnp.log(jnp.exp(-distances).mean(axis=1)).mean()

        return jax.lax.map(of_view, views)

    def draw(self, belief: Any, key: Array, n: int) -> Array:
        return jax.random.choice(key, self.cells, (n,), p=jnp.exp(belief))

    def best(self, belief: np.ndarray) -> np.ndarray:
        return self.cells[belief.argmax()]

    def found(self, belief: np.ndarray) -> bool:
        near = np.linalg.norm(self.cells - self.best(belief), axis=1) <= self.radius
        return bool(np.exp(belief[near]).sum() >= CONFIDENCE)
