"""Poses that are proposed by a search of the observed frame.

Before a step is taken in, a few draws from its prior show which body each pose places and roughly where. A search on
the host then gives each pose some modes. The pose is drawn from

    q(x) = PRIOR_SHARE p(x) + (1 - PRIOR_SHARE) Σ wₖ tₖ(x),

where p is its prior and tₖ is a Student-t about mode k, and tempering takes out q again. This is the defensive
mixture of Hesterberg (1995), "Weighted average importance sampling and defensive mixture distributions".
"""

import math
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from jaxtyping import Array, Float
from scipy.spatial.transform import Rotation

from ... import pose
from ..._geometry.bodies import Body
from ..._geometry.camera import Camera
from .._conditioning import Data
from .._placements import bodies_placed
from .._scoring import Observed, Scorer
from .._sites import Layout
from ._target import Particle, Target, row_of

DRAWS = 12
PRIOR_SHARE = 0.2
DEGREES = 8  # of freedom
# Of a six-dimensional Student-t, and of rotation vectors against the sphere of quaternions, where each is twice.
LOG_CONSTANT = (
    math.lgamma(DEGREES / 2 + 3) - math.lgamma(DEGREES / 2) - 3 * math.log(DEGREES * math.pi) + math.log(4)
)


class Sought(NamedTuple):
    """A body to search for.

    Attributes:
        world: The matrix from the world's frame to the camera's.
        expected, last: Its poses in the world: draws from the prior, and any particles' in the step before.
    """

    body: Body
    scale: float
    color: np.ndarray
    camera: Camera
    world: np.ndarray
    expected: np.ndarray
    last: np.ndarray


class Modes(NamedTuple):
    """What a search found, best first.

    Attributes:
        poses: Matrices to the world's frame, from one at the body's point `center`.
        roots: Of each mode's covariance, in a shift and a rotation vector along the world's axes.
    """

    poses: Float[np.ndarray, "modes 4 4"]
    center: Float[np.ndarray, " 3"]
    roots: Float[np.ndarray, "modes 6 6"]
    weights: Float[np.ndarray, " modes"]


@runtime_checkable
class Search(Protocol):
    modes: int

    def _find(self, sought: Sought, frame: np.ndarray, rng: np.random.Generator) -> Modes: ...


class Guide(NamedTuple):
    """The proposal for each pose of a site. The last of `log_shares` is the prior's."""

    center: Float[Array, "poses 3"]
    means: Float[Array, "poses modes 7"]
    roots: Float[Array, "poses modes 6 6"]
    whitening: Float[Array, "poses modes 6 6"]
    log_volumes: Float[Array, "poses modes"]
    log_shares: Float[Array, "poses modes+1"]

    @staticmethod
    def of(found: list[Modes | None], modes: int) -> "Guide":
        count = len(found)
        center, means = np.zeros((count, 3)), np.tile(np.eye(7)[3], (count, modes, 1))
        roots, shares = np.tile(np.eye(6), (count, modes, 1, 1)), np.tile(np.eye(modes + 1)[-1], (count, 1))
        for index, each in enumerate(found):
            if each is not None and (size := len(each.poses)):
                turns = Rotation.from_matrix(each.poses[:, :3, :3]).as_quat(scalar_first=True)
                center[index], means[index, :size] = each.center, np.hstack([each.poses[:, :3, 3], turns])
                roots[index, :size], shares[index, -1] = each.roots, PRIOR_SHARE
                shares[index, :size] = (1 - PRIOR_SHARE) * each.weights / each.weights.sum()
        log_shares = np.log(shares, out=np.full(shares.shape, -np.inf), where=shares > 0)
        parts: Any = center, means, roots, np.linalg.inv(roots), np.linalg.slogdet(roots)[1], log_shares
        return Guide(*(part.astype(np.float32) for part in parts))

    def best(self) -> list[list[float] | None]:
        """The first mode of each pose, if it has any."""
        means, turns = self.means[:, 0], Rotation.from_quat(self.means[:, 0, 3:], scalar_first=True)
        poses = np.hstack([means[:, :3] - turns.apply(self.center), means[:, 3:]]).tolist()
        return [
            each if share < 0 else None for each, share in zip(poses, self.log_shares[:, -1], strict=True)
        ]

    def sample(self, key: Array, from_prior: Array) -> Array:
        (count, modes), keys = self.log_volumes.shape, jax.random.split(key, 3)
        chosen = jax.random.categorical(keys[0], self.log_shares)
        mean, root = (
            jnp.asarray(each)[np.arange(count), chosen % modes] for each in (self.means, self.roots)
        )
        chi_square = 2 * jax.random.exponential(keys[1], (count, DEGREES // 2)).sum(axis=1, keepdims=True)
        steps = (root * jax.random.normal(keys[2], (count, 1, 6))).sum(axis=-1) * jnp.sqrt(
            DEGREES / chi_square
        )
        turned = pose.quaternion_multiply(pose.quaternion_from_rotation_vector(steps[:, 3:]), mean[:, 3:])
        drawn = pose.make(mean[:, :3] + steps[:, :3] - pose.rotate(turned, self.center), turned)
        return jnp.where(chosen[:, None] < modes, drawn, from_prior.reshape(-1, 7)).reshape(from_prior.shape)

    def log_prob(self, value: Array, log_prior: Array) -> Array:
        """Of each pose, given its density under the prior."""
        poses = value.reshape(-1, 1, 7)
        turn = pose.rotation_vector(
            pose.quaternion_multiply(poses[..., 3:], pose.quaternion_inverse(self.means[..., 3:]))
        )
        steps = jnp.concatenate(
            [pose.apply(poses, self.center[:, None]) - self.means[..., :3], turn], axis=-1
        )
        distances = ((self.whitening * steps[:, :, None]).sum(axis=-1) ** 2).sum(axis=-1)
        haar = 2 * jnp.log(jnp.sinc(jnp.linalg.norm(turn, axis=-1) / (2 * jnp.pi)))
        each = LOG_CONSTANT - (DEGREES / 2 + 3) * jnp.log1p(distances / DEGREES) - self.log_volumes - haar
        return logsumexp(self.log_shares + jnp.hstack([each, log_prior.reshape(-1, 1)]), axis=1)


class Sight(NamedTuple):
    """What some draws rendered, and the frame that it is compared with. `bodies` has each pose's, by site."""

    frame: Array
    world: Array
    scales: Array
    colors: Array
    expected: Float[Array, "draws bodies 7"]
    last: Float[Array, "draws bodies 7"]
    bodies: dict[str, Array]


def look(
    target: Target, data: Data, key: Array, time: Array, particles: Particle | None
) -> tuple[list[Sight | None], list[Any]]:
    """At the static poses and those of step `time - 1`. Also gives, for each, the bodies and camera that were drawn.

    `particles` have taken in the steps before. Without them, it is the first.
    """
    structure, space, calls = target.structure, target.space, list[Any]()

    def anew(layout: Layout) -> dict[str, Any]:
        blank = layout.values(jnp.zeros(layout.size))[0]
        return {"latents": blank, "redraw": dict.fromkeys(blank, True)}

    def step(
        rollout: Any, state: list[Array], t: Array, key: Array, **latents: Any
    ) -> tuple[Scorer, list[Array]]:
        return structure.step(rollout, state, t, row=row_of(data.series, t), key=key, **latents)

    def one(key: Array, particle: Particle | None) -> list[Any]:
        before = now = None
        if particle is None:
            start, rollout = structure.start(data, key=key, **anew(space.static))
            state = structure.model.state(rollout.carry) if rollout and space.window else []
        else:
            static, rows = space.split(particle.point)
            start, rollout = structure.start(data, space.static.values(static)[0], key)
            before, state = step(
                rollout, particle.latest, time - 2, key, latents=space.step.values(rows[0])[0]
            )
        if space.window:
            now = step(rollout, state, time - 1, key, **anew(space.step))[0]
        first = None if particle else _frame(start) or _frame(now)
        return [seen(first, start, space.static, None), seen(_frame(now), now, space.step, _frame(before))]

    def seen(site: Observed | None, scorer: Any, layout: Layout, before: Observed | None) -> Any:
        poses = {each.name: scorer.values[each.name] for each, _ in layout.of_kind("pose") if scorer}
        calls.append(site and (site.view.bodies, site.view.camera))
        if site is None or not poses:
            return None
        view, last = site.view, before.view.poses if before else jnp.full_like(site.view.poses, jnp.nan)
        drawn = jnp.where(view.view.present[:, None], view.poses, 1e9 * np.eye(7)[:1])
        return (
            site.value,
            view.view.world,
            view.view.scale,
            view.view.color,
            view.poses,
            last,
            poses,
            drawn,
            view.radii,
        )

    def sight(frame: Array, world: Array, scales: Array, colors: Array, *rest: Any) -> Sight:
        expected, last, latents, drawn, radii = rest
        bodies = {
            name: bodies_placed(each.reshape(DRAWS, -1, 7), drawn, radii.clip(1e-9))
            for name, each in latents.items()
        }
        return Sight(frame[0], world[0], scales.mean(axis=0), colors[0], expected, last, bodies)

    some = jax.tree.map(lambda leaf: leaf[np.arange(DRAWS) * len(leaf) // DRAWS], particles)
    return [found and sight(*found) for found in jax.vmap(one)(jax.random.split(key, DRAWS), some)], calls


def searched(search: Search, sight: Sight, call: Any, rng: np.random.Generator) -> dict[str, Guide]:
    """A guide for each site of the sight."""
    bodies, camera = call

    def find(index: int) -> Modes:
        known = (
            float(sight.scales[index]),
            np.asarray(sight.colors[index]),
            camera,
            np.asarray(sight.world, float),
        )
        poses = np.asarray(sight.expected[:, index]), np.asarray(sight.last[:, index])
        return search._find(Sought(bodies[index], *known, *poses), np.asarray(sight.frame), rng)

    return {
        name: Guide.of([find(index) if index >= 0 else None for index in placed.tolist()], search.modes)
        for name, placed in sight.bodies.items()
    }


def _frame(scorer: Scorer | None) -> Observed | None:
    """The first observed depth or RGB-D image of something that was rendered."""
    sites = (site for site in (scorer.observed if scorer else ()) if site.view is not None)
    return next(
        (site for site in sites if jnp.shape(site.value) in (site.view.size, (*site.view.size, 4))), None
    )
