"""What the renderer's calls and the observed depth say of the poses among the latents.

Nothing here decides what is sampled: it only shapes proposals, so a wrong guess costs time and not correctness.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.smc.resampling import systematic
from jax.scipy.special import gammaincc
from jaxtyping import Array, Bool, Float, Int

from ..._geometry.symmetry import Symmetry
from .._placements import bodies_placed
from .._scoring import Scorer
from ._residuals import Residuals
from ._space import Space
from ._target import Particle

POINTS = 48
UNEXPLAINED = 4.0  # deviations in front of the prediction
BEHIND = 0.7  # radii, by which a body's origin lies behind its visible surface
DIFFERENCE = 0.1  # deviations
REACH = 2.2  # radii, within which a pixel may be of a body
LEAST_SHOWN = 5  # pixels
GROUP = 24  # the most symmetries that a shape has


class Cues(NamedTuple):
    """For each current pose the body that it places, and some observed points that the particles do not explain.

    Attributes:
        body: The body's index, or -1 if it is not known.
        turns, spins: Its `Symmetry`, with `turns` repeated to one length.
        travel: How far it has gone from its pose by the newest frame.
        rays: The direction in which each point was seen.
        nudges: For each point, the least change in `Space.vectors` that would take some body to it.
        found: Whether there are any such points.
    """

    body: Int[Array, " poses"]
    turns: Float[Array, "poses group 4"]
    spins: Int[Array, " poses"]
    long_axis: Float[Array, "poses 4"]
    radius: Float[Array, " poses"]
    travel: Float[Array, "poses 3"]
    points: Float[Array, "points 3"]
    rays: Float[Array, "points 3"]
    nudges: Float[Array, "points vectors"]
    found: Bool[Array, ""]

    @staticmethod
    def none(space: Space) -> "Cues":
        count, nowhere = space.current, jnp.zeros((POINTS if space.current or len(space.vectors) else 0, 3))
        turns = jnp.zeros((count, GROUP, 4)).at[..., 0].set(1)
        body, spins = jnp.full(count, -1, int), jnp.zeros(count, int)
        return Cues(
            body,
            turns,
            spins,
            turns[:, 0],
            jnp.ones(count),
            jnp.zeros((count, 3)),
            nowhere,
            nowhere,
            jnp.zeros((len(nowhere), len(space.vectors))),
            jnp.array(False),
        )


def find_cues(
    space: Space,
    rescore: Callable[[Particle], list[Scorer]],
    old: Cues,
    some: Particle,
    spread: Array,
    key: Array,
) -> Cues:
    """Render a few particles at the newest frame, and compare. `spread` is 0 for coordinates that cannot move."""
    symmetries, long_axes = [], []

    def one(particle: Particle) -> tuple[Array, Array, tuple[Array, ...]] | None:
        if (scorer := _last_to_render(rescore(particle))) is None:
            return None
        symmetries.extend([*scorer.view.symmetries, Symmetry()])
        long_axes.extend([*scorer.view.long_axes, (1, 0, 0, 0)])
        return scorer.view.poses, scorer.view.radii, _unexplained(scorer)

    if not len(old.points) or (seen := jax.vmap(one)(some)) is None:
        return old
    drawn, radii, (points, rays, unexplained) = seen
    latent = some.point[:, space.poses[: space.current]]
    body = jnp.where(old.body >= 0, old.body, bodies_placed(latent, drawn, radii))
    weights = unexplained.sum(axis=0)
    chosen = systematic(key, weights / jnp.maximum(weights.sum(), 1), POINTS)
    goals = points[0, chosen, None] + BEHIND * radii[0][None, :, None] * rays[0, chosen, None]
    first = jax.tree.map(lambda leaf: leaf[0], some)
    nudges = _nudges(space, rescore, first, goals - drawn[:1, :, :3], spread[space.vectors], key)
    return Cues(
        body,
        jnp.array(np.array([np.resize(each.turns, (GROUP, 4)) for each in symmetries]), float)[body],
        jnp.array([each.spins for each in symmetries])[body],
        jnp.array(np.array(long_axes), float)[body],
        jnp.where(body >= 0, radii[0, body], radii[0].mean()),
        jnp.where(body[:, None] >= 0, drawn[0, body, :3] - latent[0, :, :3], 0),
        points[0, chosen],
        rays[0, chosen],
        nudges,
        weights.any(),
    )


class BodyFits(NamedTuple):
    """How one particle's bodies explain the newest frame, for each current pose.

    Attributes:
        suspect: It lies near pixels that are not explained, or does not show at all.
        pixels: In how many it shows.
        p_value: Of the residuals there.
        neighbors: The bodies that are close enough to touch it, and itself.
    """

    suspect: Bool[Array, " poses"]
    pixels: Float[Array, " poses"]
    p_value: Float[Array, " poses"]
    neighbors: Bool[Array, "poses poses"]


def body_fits(scorers: list[Scorer], cues: Cues) -> BodyFits:
    scorer, zeros = _last_to_render(scorers), jnp.zeros(len(cues.body))
    if scorer is None or not len(zeros):
        return BodyFits(zeros > 0, zeros, zeros + 1, jnp.eye(len(zeros), dtype=bool))
    centers, reach = scorer.view.poses[cues.body, :3], REACH * cues.radius
    pixels = count = surprise = surplus = zeros
    for view, depth, residuals in _depth_images(scorer):
        found = residuals.surprise()
        points = jnp.stack([view.back_project(image)[0] for image in (depth, depth - residuals.error)])
        near = (jnp.linalg.norm(points[:, :, None] - centers[None, None], axis=-1) < reach[None, None]).any(
            axis=0
        )
        stray = (jnp.abs(residuals.error) > (UNEXPLAINED + 1) * residuals.sigma) & (found.weight > 0)
        surplus += (stray - 3 * residuals.outliers).ravel() @ near.astype(float)
        own = (scorer.view.in_bounds(points[1])[:, cues.body] & (cues.body >= 0)[None]).astype(float)
        pixels += (found.weight > 0).ravel() @ own
        count += found.weight.ravel() @ own
        surprise += (found.weight * found.surprise).ravel() @ own
    # Each pixel's surprise is exponential under the model, so their sum has a gamma distribution.
    p_value = jnp.where(count > 0, gammaincc(count, surprise), 1)
    neighbors = jnp.linalg.norm(centers[:, None] - centers[None], axis=-1) < reach[:, None] + reach[None]
    return BodyFits((surplus > 0) | (pixels < LEAST_SHOWN), pixels, p_value, neighbors)


def _nudges(
    space: Space,
    rescore: Callable[[Particle], list[Scorer]],
    particle: Particle,
    shifts: Float[Array, "points bodies 3"],
    spread: Array,
    key: Array,
) -> Float[Array, "points vectors"]:
    """One Gauss–Newton step for each point and a random body, from finite differences of where bodies are drawn."""
    if not len(spread):
        return jnp.zeros((POINTS, 0))

    def positions(step: Array) -> Array:
        scorer: Any = _last_to_render(
            rescore(particle._replace(point=particle.point.at[space.vectors].add(step)))
        )
        drawn: Array = scorer.view.poses[:, :3]
        return drawn

    moved = jax.vmap(positions)(DIFFERENCE * jnp.eye(len(spread) + 1, len(spread)) * spread[None])
    slopes = jnp.nan_to_num(moved[:-1] - moved[-1:]).transpose(1, 2, 0) / DIFFERENCE
    gram = slopes @ slopes.mT
    size = jnp.trace(gram, axis1=1, axis2=2)
    damped = gram / size.clip(1e-20)[:, None, None] + 1e-4 * jnp.eye(3)[None]
    adjugate = jnp.cross(jnp.roll(damped, -1, axis=1), jnp.roll(damped, -2, axis=1))
    inverse = adjugate / ((adjugate[:, 0] * damped[:, 0]).sum(axis=1) * size.clip(1e-20))[:, None, None]
    body = jax.random.categorical(key, jnp.log(size > 0), shape=(POINTS,))
    steps = shifts[np.arange(POINTS), body][:, None] @ (inverse @ slopes)[body]
    return jnp.where(size.any(), steps[:, 0] * spread[None], 0)


def _last_to_render(scorers: list[Scorer]) -> Scorer | None:
    return next((scorer for scorer in reversed(scorers) if scorer.view is not None), None)


def _depth_images(scorer: Scorer) -> Iterator[tuple[Any, Array, Residuals]]:
    for site in scorer.observed:
        residuals = Residuals.of(site)
        if residuals and site.view is not None and jnp.shape(site.value) == site.view.size:
            yield site.view, jnp.nan_to_num(site.value), residuals


def _unexplained(scorer: Scorer) -> tuple[Array, ...]:
    """The points and rays of every observed depth image, and which lie in front of what was predicted."""
    found = [(jnp.zeros((1, 3)), jnp.zeros((1, 3)), jnp.zeros(1))]
    for view, depth, residuals in _depth_images(scorer):
        nearer = (residuals.error < -UNEXPLAINED * residuals.sigma) | (residuals.error == depth)
        nearer &= (depth > 0) & (residuals.weight > 0)
        # A body shows in pixels that are side by side, and a stray reading does not.
        patch = nearer & (jnp.roll(nearer, 1, axis=0) | jnp.roll(nearer, 1, axis=1))
        found.append((*view.back_project(depth), patch.ravel().astype(float)))
    return tuple(map(jnp.concatenate, zip(*found, strict=True)))
