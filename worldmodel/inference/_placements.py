"""Which bodies an episode's sites describe, and where a posterior's draws put them.

Sites and bodies are matched by comparing a few draws from the prior with the first scenes that they lead to.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .. import pose
from .._episode.loop import loop
from .._episode.rollouts import first_scene
from .._episode.rows import without_handlers
from .._geometry.camera import Camera
from .._geometry.scene import Scene
from .._geometry.symmetry import Symmetry
from .._runtime import checks
from .._runtime.chunks import ChunkedMap
from ._conditioning import Data, Observations
from ._problem import Problem

DRAWS = 4
MOST_MISMATCH = 0.05  # a turn of 25°, or a shift of five radii
USUAL_RADIUS = 0.1  # in metres, for a body whose shape no renderer has told us

# The fields of a scene that a site can be, with the names of their last axis.
XYZ, WXYZ = ("x", "y", "z"), ("qw", "qx", "qy", "qz")
COMPONENTS = {
    "pose": XYZ + WXYZ,
    "quaternion": WXYZ,
    "color": ("red", "green", "blue"),
    **dict.fromkeys(("position", "velocity", "angular_velocity", "inertia"), XYZ),
    **dict.fromkeys(("mass", "friction", "rolling_friction", "restitution", "scale"), ()),
}


class Label(NamedTuple):
    """A site is this field of these bodies, in order. `bodies` is empty if they are not known."""

    field: str
    bodies: tuple[str, ...] = ()


class Placements(NamedTuple):
    """What an episode's sites have to do with its bodies.

    Attributes:
        labels: By site, for those that are a field of the first scene.
        symmetries: For each pose of each latent site, that of the body which it places.
        has_scene: Whether the episode renders or carries a scene.
    """

    labels: dict[str, Label]
    symmetries: dict[str, list[Symmetry]]
    has_scene: bool = False


class Replay(NamedTuple):
    """The scenes of some draws.

    Attributes:
        fields: `pose`, `scale`, `color` and `present`, each of shape (draws, steps, bodies, ...).
        cameras: For each observed site that is a rendered image, its camera and that camera's pose at each step.
    """

    names: tuple[str, ...]
    fields: dict[str, np.ndarray]
    cameras: dict[str, tuple[Camera, np.ndarray]]


def bodies_placed(
    latent: Float[Array, "draws poses 7"],
    drawn: Float[Array, "draws bodies 7"],
    radii: Float[Array, "draws bodies"],
) -> Int[Array, " poses"]:
    """The index of each pose's body, or -1 if none was drawn near it."""
    xp = latent.__array_namespace__()
    distance = xp.linalg.norm(latent[:, :, None, :3] - drawn[:, None, :, :3], axis=-1)
    turn = 1 - (latent[:, :, None, 3:] * drawn[:, None, :, 3:]).sum(axis=-1) ** 2
    # `World.separate` may have lifted a body, but it does not turn it.
    mismatch = 0.01 * (distance / radii[:, None]).min(axis=0) + turn.mean(axis=0)
    return xp.where(mismatch.min(axis=1) < MOST_MISMATCH, mismatch.argmin(axis=1), -1)


def symmetries_of(problem: Problem) -> dict[str, list[Symmetry]]:
    return placements_of(problem).symmetries


def placements_of(problem: Problem) -> Placements:
    return problem._structure.cached("placements", build=partial(_placements, problem))


def _placements(problem: Problem) -> Placements:
    structure = problem._structure
    names: list[str] = []
    known: list[Symmetry] = []
    latents = *structure.static, *structure.per_step

    def first_frame(key: Array, data: Data) -> tuple[Any, ...]:
        blank = {site.name: jnp.zeros(site.shape, site.dtype) for site in latents}
        scorer, rollout = structure.start(data, blank, key, redraw=(redraw := dict.fromkeys(blank, True)))
        values, view, scene = scorer.derived | scorer.values, scorer.view, None
        if rollout is not None:
            state, scene = structure.model.state(rollout.carry), _single_scene(rollout.carry)
            scorer, _ = structure.step(rollout, state, jnp.array(0), blank, {}, key, redraw=redraw)
            values, view = values | scorer.derived | scorer.values, view or scorer.view
        if view is not None:
            names[:], known[:] = [body.name for body in view.bodies], view.symmetries
            fields = {"pose": view.poses, "position": view.poses[:, :3], "quaternion": view.poses[:, 3:]}
        elif scene is not None:
            names[:], known[:], fields = scene.names, [Symmetry()] * len(scene.names), {}
        else:
            return ()
        if scene is not None and list(scene.names) == names:
            fields = {field: getattr(scene, field) for field in COMPONENTS} | fields
        sites = *latents, *structure.derived[0], *structure.derived[1]
        radii = jnp.full(len(names), USUAL_RADIUS) if view is None else view.radii
        return {site.name: values[site.name] for site in sites if site.shape}, fields, radii

    keys, data = jax.random.split(jax.random.key(0), DRAWS), problem._data._replace(series={})
    program, poses = ChunkedMap(first_frame), [site for site in latents if site.kind == "pose"]
    labels = {site.name: Label("pose") for site in poses}
    symmetries = {site.name: [Symmetry()] * (site.size // 7) for site in poses}
    if not (types := program.result(keys, data)) or not types[0]:
        return Placements(labels, symmetries, has_scene=bool(types))

    values, fields, radii = program(keys, data)
    for name, value in values.items():
        if name in symmetries:
            bodies = bodies_placed(value.reshape(DRAWS, -1, 7), fields["pose"], radii).tolist()
            symmetries[name] = [known[body] if body >= 0 else Symmetry() for body in bodies]
            if _are_distinct(bodies):
                labels[name] = Label("pose", tuple(names[body] for body in bodies))
            continue
        for field in (field for field in COMPONENTS if field in fields):
            if _are_distinct(bodies := _bodies_equal(value, fields[field])):
                labels[name] = Label(field, tuple(names[body] for body in bodies))
                break
    return Placements(labels, symmetries, has_scene=True)


def _bodies_equal(site: np.ndarray, field: np.ndarray) -> list[int]:
    """For each row of a site, the one body that has its value in every draw, or -1."""
    if site.dtype.kind != "f" or not np.ptp(site) > 0:  # a constant, such as a force of 0, equals too much
        return []
    if site.shape == field.shape and np.array_equal(site, field):
        return list(range(field.shape[1]))
    rows = site[:, None] if site.ndim < field.ndim else site
    if rows.shape[2:] != field.shape[2:] or rows.shape[1] > field.shape[1]:
        return []
    equal = (rows[:, :, None] == field[:, None]).all(axis=(0, *range(3, field.ndim + 1)))
    return np.where(equal.sum(axis=1) == 1, equal.argmax(axis=1), -1).tolist()  # type: ignore[no-any-return]


def _are_distinct(bodies: list[int]) -> bool:
    return min(bodies, default=-1) >= 0 and len(set(bodies)) == len(bodies)


def _single_scene(carry: Any) -> Scene | None:
    """The scene in a carry. That of a rollout in a plate is a batch, which does not count."""
    scene = first_scene(carry)
    return scene if scene is not None and scene.pose.ndim == 2 else None


def replay(problem: Problem, draws: Mapping[str, np.ndarray], count: int) -> Replay:
    """Run the observed steps again for each of `count` draws, and keep the scene that each step draws or is given."""
    structure, model = problem._structure, problem._structure.model
    if model._trace()[1].digest != model.fingerprint.digest:
        raise ValueError(
            "the episode, or something that it reads, has changed since this posterior was inferred"
        )
    if structure.hidden:
        checks.warn(
            "the episode depends on noise that a posterior does not hold, such as that of an image which was not "
            "observed. It is drawn anew, so these scenes can stray from those that were inferred."
        )
    names: list[str] = []
    cameras: dict[str, Camera] = {}

    def shown(scorer: Any, scene: Scene | None) -> tuple[dict[str, Array], dict[str, Array]]:
        images = [site for site in scorer.observed if site.view is not None]
        cameras.update({site.name: site.view.camera for site in images})
        camera_poses = {site.name: pose.inverse(pose.from_matrix(site.view.view.world)) for site in images}
        if (call := scorer.view) is not None:
            names[:], poses, source = [body.name for body in call.bodies], call.poses, call.view
        elif scene is not None:
            names[:], poses, source = scene.names, scene.pose, scene
        else:
            return {}, {}
        fields = {field: getattr(source, field) for field in ("scale", "color", "present")}
        return fields | {"pose": poses}, camera_poses

    def run(draw: tuple[Array, dict[str, Array]], data: Data) -> Any:
        key, latents = draw
        start, rollout = structure.start(data, latents, key)

        def step(state: list[Array], t: Array, values: dict[str, Array], row: Observations) -> Any:
            assert rollout is not None
            scorer, following = structure.step(rollout, state, t, values, row, key)
            return following, shown(scorer, _single_scene(model.with_state(rollout.carry, state)))

        if rollout is not None:
            per_step = {name: value for name, value in latents.items() if name in model.within}
            with without_handlers():
                rows = loop(step, model.state(rollout.carry), problem.steps or 1, per_step, data.series)[1]
            if rows[0] and (problem.steps or start.view is None):
                return rows
        return jax.tree.map(lambda leaf: leaf[None], shown(start, None))

    latents = {site.name: draws[site.name] for site in problem._latents if site.name in draws}
    series = jax.tree.map(lambda rows: rows[: problem.steps], problem._data.series)
    keys = jax.random.split(jax.random.key(0), count)
    fields, camera_poses = ChunkedMap(run)((keys, latents), problem._data._replace(series=series))
    return Replay(tuple(names), fields, {name: (cameras[name], at[0]) for name, at in camera_poses.items()})
