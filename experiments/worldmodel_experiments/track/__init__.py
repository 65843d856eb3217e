"""Follow bodies through a depth video, and infer their friction and restitution from how they moved."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import jax
import numpy as np
from numpyro.infer import Predictive
from pydantic import Field, PositiveFloat

import worldmodel as wm

from .models import explain, film, follow, materials


@dataclass(frozen=True)
class Data:
    """A recording. Without `depth`, a video is simulated.

    Attributes:
        scale: Metres for each unit of `depth`.
        camera: Its intrinsics, if they are not those of the config's camera. The pose is always the config's.
    """

    depth: Path | None = None
    scale: PositiveFloat | None = None
    camera: Path | None = None


def run(
    key: jax.Array,
    world: wm.World,
    render: wm.Renderer,
    method: wm.SMC,
    data: Data,
    starts: dict[str, list[float]],
    frames: Annotated[int, Field(ge=3)] = 25,
    noise: PositiveFloat = 0.005,
    fit_particles: Annotated[int, Field(ge=8)] = 64,
) -> wm.Result:
    """`starts` has each body's rough position, or pose, in the first frame. `noise` is the camera's, in metres."""
    if not isinstance(method, wm.SMC) or method.lag is None:
        raise ValueError("track filters frame by frame, so its method must be SMC with a lag")
    film_key, follow_key, explain_key = jax.random.split(key, 3)
    guess, truth = _guess(world, starts), {}
    if data.depth is None:
        truth = wm.unstack(wm.simulate(film, film_key[None], args=(world, render, guess, frames, noise)))[0]
    video = truth["depth"] if data.depth is None else _recorded(data.depth, data, render.camera)

    filtered = wm.infer(
        follow, {"depth": video}, method, key=follow_key, args=(world, render, guess, len(video), noise)
    )
    path = filtered.summary()["pose"]["mean"].astype(np.float32)
    fit = wm.SMC(fit_particles, moves=8)
    posterior = wm.infer(explain, {"position": path[..., :2]}, fit, key=explain_key, args=(world, path))

    metrics: dict[str, float] = {}
    labels = [*(f"{name} friction" for name in world.names), "restitution"]
    found = np.column_stack([posterior.draws["friction"], posterior.draws["restitution"]])
    for index, label in enumerate(labels):
        metrics |= {label: found[:, index].mean(), f"{label} sd": found[:, index].std()}
        if truth:
            metrics[f"{label} truth"] = np.append(truth["friction"], truth["restitution"])[index]
    if truth:
        angles = [
            wm.queries.rotation_error(b, path[:, i], truth["pose"][:, i]) for i, b in enumerate(world.bodies)
        ]
        metrics["position error (mm)"] = 1000 * np.median(
            np.linalg.norm((path - truth["pose"])[..., :3], axis=-1)
        )
        metrics["rotation error (deg)"] = np.degrees(np.median(angles))

    inferred = np.asarray(jax.jit(jax.vmap(lambda poses: render(world.scene(poses)).depth))(path))
    return wm.Result(
        metrics,
        posterior=posterior,
        prior=Predictive(materials, num_samples=2000)(key, len(world.bodies)),
        truth=truth,
        frames=(video, inferred),
        animation=np.concatenate([video, inferred], axis=2),
        files={f"track_{index}.csv": _table(path[:, index], world.dt) for index in range(len(world.bodies))},
        notes=[
            f"Followed {', '.join(world.names)} through {len(video)} frames. Bodies are numbered in that order.",
            "The animation has the video on the left, and the tracked poses on the right.",
        ],
    )


def _guess(world: wm.World, starts: dict[str, list[float]]) -> np.ndarray:
    for name in world.names:
        if len(starts.get(name, ())) not in (3, 7):
            raise ValueError(f"parameters.starts.{name} must be a position or a pose: 3 or 7 numbers")
    return np.array([(*starts[name], 1, 0, 0, 0)[:7] for name in world.names], np.float32)


def _recorded(depth: Path, data: Data, camera: wm.Camera) -> np.ndarray:
    """The recording as `camera` would have seen it, which is how a large one is made small."""
    video = wm.recordings.read_frames(depth, scale=data.scale, calibration=data.camera)
    if video.ndim != 3:
        raise ValueError(f"{depth} holds colour, but track needs depth")
    if data.camera is None:
        return video
    real = wm.recordings.read_camera(
        data.camera, width=video.shape[2], height=video.shape[1], undistorted=True
    )
    columns = np.round((np.arange(camera.width) - camera.cx) / camera.fx * real.fx + real.cx).astype(int)
    rows = np.round((np.arange(camera.height) - camera.cy) / camera.fy * real.fy + real.cy).astype(int)
    padded = np.pad(video, ((0, 0), (0, 1), (0, 1)), constant_values=np.nan)  # what lies outside was not seen
    return padded[:, rows.clip(-1, real.height)][:, :, columns.clip(-1, real.width)]


def _table(poses: np.ndarray, dt: float) -> str:
    rows = (",".join(f"{number:.6g}" for number in (frame * dt, *pose)) for frame, pose in enumerate(poses))
    return "\n".join(["t,x,y,z,qw,qx,qy,qz", *rows, ""])
