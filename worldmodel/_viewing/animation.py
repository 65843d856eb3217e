"""A record, futures or a posterior as plain arrays: where each body is at each step, and what cameras saw."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from .._geometry.camera import Camera
from .._geometry.scene_dict import AXES
from .._runtime import checks
from .._world import World
from .._world.scene_values import _default_color
from ..inference import Futures, Posterior
from ..inference._placements import replay


class Track(NamedTuple):
    """One body. Each array's first axes are (draws, steps)."""

    position: np.ndarray
    quaternion: np.ndarray
    scale: np.ndarray
    color: np.ndarray
    present: np.ndarray


class Sensor(NamedTuple):
    """A camera, with its pose in the world and perhaps a depth image at each step."""

    camera: Camera
    poses: np.ndarray
    depth: np.ndarray | None


class Animation(NamedTuple):
    tracks: dict[str, Track]
    sensors: dict[str, Sensor]

    @property
    def shape(self) -> tuple[int, ...]:
        """(draws, steps)"""
        return next(iter(self.tracks.values())).present.shape


def animation_of(world: World, what: Any, camera: Camera | None, draws: int) -> Animation:
    sensors: dict[str, Sensor] = {}
    images: Mapping[str, Any]
    if isinstance(what, Posterior):
        images = what._observations
        bodies, sensors = _posterior_bodies(world, what, min(draws, what._count))
    elif isinstance(what, Futures):
        images, bodies = {}, _recorded_bodies(what.records, slice(draws))
    elif isinstance(what, Mapping) and np.ndim(what.get("diverged", False)):
        raise ValueError("view takes one record, not a batch of them: pick one from wm.unstack(records)")
    elif isinstance(what, Mapping):
        images, bodies = what, _recorded_bodies(what, np.newaxis)
    else:
        raise TypeError(f"view takes a record, a Posterior or Futures, not a {type(what).__name__}")

    for name in bodies.keys() - set(world.names):
        raise ValueError(f"this world has no body named {name!r}. {checks.choices(name, world.names)}")
    steps = max(fields["position"].shape[1] for fields in bodies.values())
    tracks = {name: _track(world, name, fields, steps) for name, fields in bodies.items()}
    if camera is not None and not sensors:
        depth = _depth_image(images, camera, steps)
        sensors = {"camera": Sensor(camera, _camera_poses(camera, tracks, steps), depth)}
    return Animation(tracks, sensors)


def _recorded_bodies(record: Mapping[str, Any], chosen: slice | None) -> dict[str, dict[str, np.ndarray]]:
    """`chosen` indexes each array so that its first axis is the draw."""
    if not record.get("scene"):
        raise ValueError(
            "the record has no 'scene': the episode must return one, carry one, or call wm.record"
        )

    def rows(body: Mapping[str, Any], field: str) -> np.ndarray:
        value = np.asarray(body[field])[chosen]
        if value.ndim > AXES[field] + 2:
            raise ValueError(
                f"{field} has shape {value.shape[1:]}, but view shows one recording, not a plate of them"
            )
        return value if value.ndim == AXES[field] + 2 else value[:, None]

    return {
        name: {field: rows(body, field) for field in Track._fields} for name, body in record["scene"].items()
    }


def _posterior_bodies(
    world: World, posterior: Posterior, count: int
) -> tuple[dict[str, dict[str, np.ndarray]], dict[str, Sensor]]:
    chosen = np.arange(count) * posterior._count // count  # some from each chain or island
    if posterior._problem is None:
        stored = _stored_poses(world, posterior)
        return {name: _split({"pose": poses[chosen]}) for name, poses in stored.items()}, {}

    draws = {name: values[chosen] for name, values in posterior.draws.items()}
    names, fields, cameras = replay(posterior._problem, draws, count)
    bodies = {
        name: _split({field: value[:, :, index] for field, value in fields.items()})
        for index, name in enumerate(names)
    }
    observed = posterior._observations
    return bodies, {
        site: Sensor(camera, poses, _frames(observed[site], len(poses)))
        for site, (camera, poses) in cameras.items()
        if _is_depth(observed.get(site), camera)
    }


def _stored_poses(world: World, posterior: Posterior) -> dict[str, np.ndarray]:
    """Each body's (draws, steps, 7) poses, from the sites of a posterior that has no episode to run."""
    found: dict[str, np.ndarray] = {}
    for site, draws in posterior.draws.items():
        label, count = posterior._labels.get(site), len(world.names)
        has_every_body = draws.shape[1:][-2:] == (count, 7) or (count == 1 and site in posterior._poses)
        if label is not None and label.field == "pose" and label.bodies:
            names = label.bodies
        elif has_every_body and draws.ndim <= 4:
            names = world.names
        else:
            continue
        poses = draws.reshape(len(draws), -1, len(names), 7)
        for index, name in enumerate(names):
            if name not in found or poses.shape[1] > found[name].shape[1]:  # a path says more than its start
                found[name] = poses[:, :, index]
    if not found:
        raise ValueError(
            f"no site of this posterior holds poses of the bodies {', '.join(world.names)}, and it has no episode "
            "to run again. View its forecast, or record scene.pose with numpyro.deterministic."
        )
    return found


def _split(fields: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return fields | {"position": fields["pose"][..., :3], "quaternion": fields["pose"][..., 3:]}


def _track(world: World, name: str, fields: Mapping[str, np.ndarray], steps: int) -> Track:
    """With every field at every step. A body whose pose has diverged is hidden."""
    index, position, quaternion = world.names.index(name), fields["position"], fields["quaternion"]
    finite = (
        np.isfinite(position).all(axis=-1) & np.isfinite(quaternion).all(axis=-1) & quaternion.any(axis=-1)
    )
    quaternion = np.where(finite[..., None], quaternion, (1, 0, 0, 0))
    values = Track(
        np.where(finite[..., None], position, 0),
        quaternion / np.linalg.norm(quaternion, axis=-1, keepdims=True),
        fields.get("scale", np.ones((1, 1))),
        fields.get("color", np.array([[_default_color(world.bodies[index], index)]])),
        finite & fields.get("present", True),
    )
    return Track(*(np.broadcast_to(each, (len(position), steps, *each.shape[2:])) for each in values))


def _camera_poses(camera: Camera, tracks: Mapping[str, Track], steps: int) -> np.ndarray:
    if camera.mount is None:
        return np.tile(camera.pose, (steps, 1))
    if camera.mount not in tracks:
        raise ValueError(f"the camera is mounted on {camera.mount!r}. {checks.choices(camera.mount, tracks)}")
    mount = tracks[camera.mount]
    outer, inner = (
        Rotation.from_quat(q, scalar_first=True) for q in (mount.quaternion[0].copy(), camera.pose[3:])
    )
    return np.hstack(
        [mount.position[0] + outer.apply(camera.pose[:3]), (outer * inner).as_quat(scalar_first=True)]
    )


def _depth_image(sites: Mapping[str, Any], camera: Camera, steps: int) -> np.ndarray | None:
    """The site named "depth", or else the first that holds floats in the camera's shape."""
    for name in sorted(sites, key=lambda name: name != "depth"):
        if _is_depth(sites[name], camera):
            return _frames(sites[name], steps)
    if "depth" in sites:
        checks.warn(
            f"no points are shown: 'depth' has shape {np.shape(sites['depth'])}, "
            f"but the camera's depth images are floats of shape {(camera.height, camera.width)}"
        )
    return None


def _is_depth(value: Any, camera: Camera) -> bool:
    shape = getattr(value, "shape", ())
    return shape[-2:] == (camera.height, camera.width) and len(shape) <= 3 and value.dtype.kind == "f"


def _frames(depth: Any, steps: int) -> np.ndarray:
    return np.reshape(np.asarray(depth), (-1, *depth.shape[-2:]))[:steps]
