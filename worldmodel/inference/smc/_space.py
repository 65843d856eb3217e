"""The geometry of a particle: what each of its coordinates is, and which are worth moving together.

A particle is one vector: the static latents, then those of each step in the window, newest first. Each part ends in a
seed, from which come the random draws that are not stored. A rotation takes four numbers, as a quaternion. In a
displacement, the same four hold 0 and a rotation vector.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ... import pose
from .._sites import Layout, Site

SEEDS = 2**24  # float32 holds every whole number below this
MAX_ITEMS = 32  # a site with a longer first axis is split into this many runs of items
MAX_VECTOR_COORDINATES = 48

Points = Float[Array, "particles size"]


class Block(NamedTuple):
    """Coordinates to move together. With `any_step`, those of the newest step stand for those of a random one."""

    mask: np.ndarray
    any_step: bool = False


class Space:
    """The coordinates of a window of `window` steps, and of one more that is only replayed.

    Attributes:
        age: For each coordinate, how many steps old it is. It is -1 for a static one.
        seeds, discrete, real, turns: Masks of the coordinates. `turns` marks the rotation vectors.
        parameters: A mask of the static coordinates that may still move once the window has left the start.
        low, high: The bounds of discrete coordinates, which are infinite where unknown.
        poses: (poses, 7) indices, of which the first `current` are static or of the newest step.
        owner: For each pose, the current one that is of the same body.
        vectors: The indices of current coordinates that are not of poses, but might move a body as a kick does.
        items: For each length that sites' first axes have, the (length, coordinates) indices of those sites.
            Such sites, as are poses and velocities, probably describe the same things.
    """

    def __init__(self, static: Layout, step: Layout, window: int) -> None:
        self.static, self.step, self.window = static, step, window
        self.static_size, self.step_size = static.size + 1, step.size + 1
        rows = window + 1 if window else 0
        self.age = np.append(np.full(self.static_size, -1), np.arange(rows).repeat(self.step_size))
        self.size = len(self.age)
        parts = [(static, 0), *((step, self.static_size + row * self.step_size) for row in range(rows))]
        self._sites = [
            (site, start + part.indices[site.name]) for part, start in parts for site in part.sites
        ]

        self.seeds, self.discrete, self.real, self.turns = np.zeros((4, self.size), bool)
        self.seeds[[start + part.size for part, start in parts]] = True
        self.low, self.high = np.zeros(self.size), np.where(self.seeds, SEEDS - 1.0, 0)
        poses = [np.zeros((0, 7), int)]
        for site, at in self._sites:
            if site.kind == "discrete":
                self.discrete[at] = True
                self.low[at], self.high[at] = site.bounds or (-np.inf, np.inf)
            elif site.kind == "pose":
                poses.append(at.reshape(-1, 7))
                self.real[at[..., :3]] = self.turns[at[..., 4:]] = True
            else:
                self.real[at] = True
        self.poses = np.concatenate(poses)
        self.current = int((self.age[self.poses[:, 0]] <= 0).sum())
        lasting = int((self.age[self.poses[:, 0]] < 0).sum())
        self.owner = np.append(np.arange(lasting), np.tile(np.arange(lasting, self.current), rows))
        self.parameters = np.zeros(self.size, bool)
        for site in parameter_sites(static.sites):
            self.parameters[static.indices[site.name]] = True

        is_vector = np.zeros(self.size, bool)
        for site, at in self._sites:
            is_vector[at] = site.kind != "pose" and at.size > 1
        self.vectors = np.flatnonzero(is_vector & self.real & (self.age <= 0))[-MAX_VECTOR_COORDINATES:]

        items = defaultdict(list)
        for site, at in self._sites:
            if at.size and at.ndim > (site.kind == "pose"):
                items[len(at)].append(at.reshape(len(at), -1))
        self.items = [np.hstack(same) for same in items.values()]

    def name(self, coordinate: int) -> str:
        """The site that holds a coordinate, and which item of it."""
        site, at = next((site, at) for site, at in self._sites if np.any(at == coordinate))
        index = np.argwhere(at == coordinate)[0][: at.ndim - (site.kind == "pose")].tolist()
        return f"{site.name!r}{index or ''}"

    def split(self, points: Array) -> tuple[Array, Array]:
        """The static vector, and a vector for each step."""
        rows = points[..., self.static_size :]
        count = rows.shape[-1] // self.step_size
        return points[..., : self.static_size], rows.reshape(*rows.shape[:-1], count, self.step_size)

    def aged(self, points: Array, newest: Array | None = None) -> Array:
        """Each step made one older, to make room for a new one, which is zeros unless it is given."""
        newest = jnp.zeros((*points.shape[:-1], self.step_size)) if newest is None else newest
        kept = points[..., self.static_size : -self.step_size]
        return jnp.concatenate([points[..., : self.static_size], newest, kept], axis=-1)

    def moments(self, points: Points) -> tuple[Array, Array]:
        """Each coordinate's mean and deviation, which is exactly 0 if it does not vary, and in radians for a turn."""
        finite = jnp.isfinite(points)
        low, high = (
            points.min(0, where=finite, initial=jnp.inf),
            points.max(0, where=finite, initial=-jnp.inf),
        )
        spread = jnp.where(high > low, points.std(axis=0, where=finite), 0)
        if len(at := self.poses[:, 3:]):
            likeness = ((points[1:, at] * points[:-1, at]).sum(axis=-1) ** 2).mean(axis=0)
            spread = spread.at[at].set(jnp.sqrt(jnp.maximum(2 * (1 - likeness) / 3, 1e-10))[:, None])
        return points.mean(axis=0, where=finite), spread

    def blocks(self, kind: np.ndarray) -> list[Block]:
        """Among coordinates of one kind: all, each site, and each item, alone and with the static scalars."""
        by_name = defaultdict(list)
        for site, at in self._sites:
            by_name[site.name].append(at.ravel())
        groups = [np.arange(self.size), np.flatnonzero(self.seeds), *map(np.concatenate, by_name.values())]
        runs = [run for items in self.items for run in np.array_split(items, min(len(items), MAX_ITEMS))]
        shared = np.array([at for site, at in self._sites if not at.ndim and self.age[at] < 0], int)
        groups += [*runs, *(np.append(run, shared) for run in runs)]
        static, newest, found = self.age < 0, self.age == 0, {}
        for group in groups:
            mask = np.isin(np.arange(self.size), group) & kind & (self.age < max(self.window, 0))
            spans = [Block(mask & static), Block(mask & newest), Block(mask)]
            for block in [*spans, Block(mask & newest, any_step=self.window > 1)]:
                if block.mask.any():
                    found[block.mask.tobytes(), block.any_step] = block
        return list(found.values())

    def blocks_around(self, coordinates: np.ndarray) -> list[np.ndarray]:
        """Masks of each pose that holds some of these coordinates, of all those with the rest, and of everything."""
        poses = [at for at in self.poses if np.isin(at, coordinates).any()]
        groups = [*poses, np.concatenate([coordinates, *poses]), np.arange(self.size)]
        masks = np.array([np.isin(np.arange(self.size), group) for group in groups]) & (
            self.real | self.turns
        )
        return [mask for mask in np.unique(masks, axis=0) if mask.any()]

    def displaced(self, points: Points, steps: Points) -> Points:
        """Points after a displacement whose rotation vectors are in the world's frame."""
        moved, at = points + steps, self.poses[:, 3:]
        if not len(at):
            return moved
        turn = steps[:, at[:, 1:]]
        turned = pose.quaternion_multiply(pose.quaternion_from_rotation_vector(turn), points[:, at])
        return moved.at[:, at].set(jnp.where(turn.any(axis=-1, keepdims=True), unit(turned), points[:, at]))


class Chart(NamedTuple):
    """Coordinates in which a population is compact, however its rotations are spread over symmetric copies.

    A rotation q is written r exp(u) g, where r is a reference, g is one of the body's symmetries, and the rotation
    vector u is as short as it can be. A body that can be spun freely has u = 0 along those axes.
    """

    reference: Float[Array, "poses 4"]
    turns: Float[Array, "poses group 4"]
    spins: Int[Array, " poses"]

    def coordinates(self, space: Space, points: Points) -> Points:
        if not len(at := space.poses[:, 3:]):
            return points
        turn = pose.quaternion_multiply(pose.quaternion_inverse(self.reference), points[:, at])
        inverses = pose.quaternion_inverse(self.turns)
        nearest = jnp.abs((turn[:, :, None] * inverses[None]).sum(axis=-1)).argmax(axis=-1)
        least = pose.quaternion_multiply(turn, self.turns[np.arange(len(at))[None], nearest])
        axis = pose.rotate(turn, np.array([0.0, 0, 1]))
        x, y, z = jnp.unstack(jnp.where(axis[..., 2:] < 0, -axis, axis), axis=-1)
        swing = unit(jnp.stack([1 + z, -y, x, 0 * z], axis=-1))
        vector = pose.rotation_vector(jnp.where(self.spins[None, :, None] == 1, swing, least))
        vector = jnp.where(self.spins[None, :, None] == 3, 0, vector)
        return points.at[:, at].set(jnp.pad(vector, ((0, 0), (0, 0), (1, 0))))

    def centered(self, space: Space, point: Array) -> Float[Array, "poses 4"]:
        """A reference at `point`. Of its symmetric copies it is the nearest, so that the axes keep their meaning."""
        turn = pose.quaternion_from_rotation_vector(
            self.coordinates(space, point[None])[0, space.poses[:, 4:]]
        )
        return jnp.where(
            jnp.isfinite(turn), unit(pose.quaternion_multiply(self.reference, turn)), self.reference
        )

    def shifted(self, space: Space, points: Points, steps: Points) -> Points:
        """Points after a displacement whose rotation vectors are in the reference's frame."""
        if len(at := space.poses[:, 4:]):
            steps = steps.at[:, at].set(pose.rotate(self.reference, steps[:, at]))
        return space.displaced(points, steps)

    def carried(self, space: Space, points: Points, old: Points, new: Points) -> tuple[Points, Array]:
        """Points taken from the coordinates `old` to `new`, and the log of the volume there over that here.

        That is -inf where `new` is past the chart's edge, so that the same point has other coordinates.
        """
        steps, log_volume = new - old, jnp.zeros(len(points))
        if len(at := space.poses[:, 4:]):
            start, end = (pose.quaternion_from_rotation_vector(u[:, at]) for u in (old, new))
            turn = pose.rotation_vector(pose.quaternion_multiply(end, pose.quaternion_inverse(start)))
            steps = steps.at[:, at].set(jnp.where(steps[:, at].any(axis=-1, keepdims=True), turn, 0))
            log_volume = (self.log_volumes(new[:, at]) - self.log_volumes(old[:, at])).sum(axis=1)
        return self.shifted(space, points, steps), log_volume

    def free(self, space: Space) -> Bool[Array, " size"]:
        """The continuous coordinates that the chart does not hold at 0."""
        held = self.spins[:, None] >= np.array([[3, 3, 1]])
        return jnp.asarray(space.real | space.turns).at[space.poses[:, 4:]].set(~held)

    def log_volumes(self, vectors: Float[Array, "particles poses 3"]) -> Float[Array, "particles poses"]:
        """Of the rotations in a unit of rotation vectors. It is -inf past the chart's edge."""
        angle, quaternion = jnp.linalg.norm(vectors, axis=-1), pose.quaternion_from_rotation_vector(vectors)
        nearest = jnp.abs((quaternion[:, :, None] * self.turns[None]).sum(axis=-1)).max(axis=-1)
        inside = (angle < jnp.pi) & (quaternion[..., 0] >= nearest - 1e-6)
        # The area of a sphere of axes, or the Haar measure, in exponential coordinates.
        volume = jnp.where(
            self.spins[None] == 1, jnp.sinc(angle / jnp.pi), jnp.sinc(angle / (2 * jnp.pi)) ** 2
        )
        inside = jnp.where(self.spins[None] == 1, angle <= jnp.pi / 2, inside)
        return jnp.where(inside, jnp.log(volume), -jnp.inf)


def parameter_sites(static: Iterable[Site]) -> list[Site]:
    """Those that a normal distribution can stand in for, so that a filter with a lag goes on learning them."""
    return [site for site in static if site.kind not in ("pose", "discrete", "circular", "sphere")]


def unit(vectors: Array) -> Array:
    return vectors * jax.lax.rsqrt((vectors**2).sum(axis=-1, keepdims=True))
