"""Infer an object's physics from tracked tosses, and predict other tosses by the median of noisy landings."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse
from pydantic import Field
from scipy.spatial.transform import Rotation

import worldmodel as wm
from worldmodel.queries import Region, median_angle, median_pose, prediction_regions
from worldmodel.recordings import Track, read_tracks, to_csv

Values = Mapping[str, Any]  # one for each of the priors' names
Count = Annotated[int, Field(ge=16, le=10_000)]
Ensemble = Annotated[int, Field(ge=8, le=4096)]

CONTACT_PRIORS = {"friction": dist.LogNormal(np.log(0.25), 0.7), "restitution": dist.Beta(1.5, 3.0)}
CHECKPOINTS = 4  # times at which a landing is compared with its recording
CORNERS = np.array([(1, 1, 1), (1, -1, -1), (-1, 1, -1), (-1, -1, 1)]) / 2


@dataclass(frozen=True)
class Data:
    """CSV files of pose tracks. Without `test`, every fourth toss of `train` is held out."""

    train: Path | None = None
    test: Path | None = None


@dataclass(frozen=True, eq=False)
class Tossed:
    """An object to toss. Its state is a pose and its joints, then a velocity, a spin and the joints' rates."""

    world: wm.World
    priors: Mapping[str, dist.Distribution]
    scene: Callable[..., wm.Scene]  # of the world, the values, and the keywords that place it
    floor: Callable[[Values], Any]  # the height in a recording at which contacts begin
    length: float  # the unit of position errors
    reach: float  # from the tracked point to the farthest corner
    seconds: float  # of each landing that are fitted
    noise: tuple[float, float, float]  # between tosses: m/s, rad/s and a share of the friction
    joints: Mapping[str, str]  # the model's name for each column of a recording

    def keywords(self, state: Any, floor: Any = 0.0) -> dict[str, Any]:
        root, names = self.world.names[0], self.joints.values()
        pose, angles, velocity, spin, rates = jnp.split(state, np.cumsum([7, len(names), 3, 3]))
        link = {"poses": pose.at[2].add(-floor), "velocity": velocity, "angular_velocity": spin}
        joints = {"joint_position": angles, "joint_velocity": rates} if names else {}
        keywords = {key: {root: value} for key, value in link.items()}
        return keywords | {key: dict(zip(names, value, strict=True)) for key, value in joints.items()}

    def at_rest(self, coordinates: Array) -> wm.Scene:
        return self.world.scene(**self.keywords(jnp.pad(coordinates, (0, len(coordinates) - 1))))

    def markers(self, poses: Array) -> Array:
        """Four points on each link, as a motion-capture system would follow."""
        return wm.pose.apply(poses[..., None, :], self.length * CORNERS)

    def cut(self, track: Track) -> tuple[Track, Track]:
        """A flight and a landing. Both hold the start frame, the last before a corner can reach the table."""
        start = max(0, int(np.append(track.pose[:, 2] <= self.reach, True).argmax()) - 1)
        return track[: start + 1], track[start:]

    def start(self, track: Track) -> np.ndarray:
        return self.cut(track)[0].final_state(0.03, acceleration=self.world.gravity)


def landings(tossed: Tossed, starts: Array, stride: int) -> None:
    """The episode to fit: one object for all tosses, whose markers are seen every `stride` steps."""
    values = {name: numpyro.sample(name, prior) for name, prior in tossed.priors.items()}
    error = numpyro.sample("error", dist.LogNormal(np.log(0.1 * tossed.length), 1))
    world, floor = tossed.world, tossed.floor(values)

    def step(scenes: wm.Scene, t: Array) -> wm.Scene:
        scenes = jax.lax.fori_loop(0, stride, lambda _, now: jax.vmap(world.step)(now), scenes)
        markers = tossed.markers(scenes.pose.at[..., 2].add(floor))
        # The tails are long, because a toss that tips onto another face says little.
        numpyro.sample("markers", dist.StudentT(4, markers, error * (t + 1) / CHECKPOINTS).to_event(3))
        return scenes

    # All the errors of a toss come from the same few impacts, so together they count as one number.
    share = 1 / (CHECKPOINTS * len(world.bodies) * CORNERS.size)
    with numpyro.plate("tosses", len(starts)), numpyro.handlers.scale(scale=share):
        scenes = jax.vmap(lambda start: tossed.scene(world, values, **tossed.keywords(start, floor)))(starts)
        wm.rollout(step, scenes, CHECKPOINTS)


def landing(tossed: Tossed, values: Values, start: Array, steps: int) -> None:
    """The episode to predict with: one way in which a toss may go. The site `path` holds its pose and joints."""
    world, floor, count = tossed.world, tossed.floor(values), len(tossed.joints)
    spread = np.repeat(np.outer([0.04, 1], tossed.noise[:2]), [3, 4 + count, 3, 3 + count])
    start += spread * numpyro.sample("start", dist.Normal().expand(start.shape))
    first = tossed.scene(world, values, **tossed.keywords(start, floor))
    friction = first.friction * numpyro.sample("friction", dist.LogNormal(0, tossed.noise[2]))
    joints = np.array([6 + world.joint_names.index(name) for name in tossed.joints.values()], int)

    def step(scene: wm.Scene, t: Array) -> wm.Scene:
        pose = scene.pose[0].at[2].add(floor)
        numpyro.deterministic("path", jnp.append(pose, scene.joint_position[joints]))
        grip, bounce = numpyro.sample("contact", dist.Normal(np.array([1.0, 0]), np.array([0.15, 0.05])))
        restitution = jnp.clip(first.restitution + bounce, 0, 1)
        return world.step(scene.replace(friction=friction * abs(grip), restitution=restitution))

    wm.rollout(step, first, steps)


def simulated(key: Array, tossed: Tossed, truth: Values, count: int) -> dict[str, Track]:
    """Tosses of 0.9 s, as a tracker would see them."""
    rng, joints = np.random.default_rng(np.asarray(jax.random.key_data(key))), len(tossed.joints)
    poses = np.insert(Rotation.random(count, rng).as_quat(), [0, 0, 0], [0, 0, tossed.reach + 0.06], axis=1)
    others = rng.normal(0, np.repeat([1, 0.7, 0, 4], [joints, 2, 1, 3 + joints]), (count, 6 + 2 * joints))
    time = np.arange(0, 0.9, tossed.world.dt)
    args = tossed, truth, np.hstack([poses, others]), len(time)
    paths = wm.simulate(landing, jax.random.split(key, count), args, in_axes=(None, None, 0, None))["path"]
    paths = rng.normal(paths, 5e-4 * np.repeat([tossed.length, 1], [3, 4 + joints]))
    return {str(index): Track.of(time, path) for index, path in enumerate(paths)}


def load(
    key: Array, tossed: Tossed, truth: Values, data: Data, count: int
) -> tuple[list[Track], dict[str, Track]]:
    """The tosses to fit and those to predict. With no data, they are simulated from `truth`."""
    if data.train is None and data.test is not None:
        raise ValueError("data.test needs data.train, the tosses to fit on")
    files = [read_tracks(path, joints=list(tossed.joints)) for path in (data.train, data.test) if path]
    for path, tracks in zip((data.train, data.test), files, strict=False):
        height = np.median([track.pose[-1, 2] for track in tracks.values()])
        if not 0 < height < 2.5 * tossed.reach:
            raise ValueError(
                f"the tosses in {path} end at z = {height:.4g} m, but the object is {tossed.length:g} m long. "
                "Check its size, and give positions in metres with z up from the table."
            )
        for name in (name for name, track in tracks.items() if np.isnan(tossed.start(track)).any()):
            raise ValueError(f"{path}: toss {name!r} needs two rows before it nears the table, or rates")
    tracks = files[0] if files else simulated(key, tossed, truth, count)
    test = files[1] if data.test else {name: tracks.pop(name) for name in list(tracks)[3::4]}
    if len(train := [track for track in tracks.values() if len(tossed.cut(track)[1].time) > 1]) < 10:
        raise ValueError(f"at least 10 tosses must land to fit on, but {data.train} leaves {len(train)}")
    return train, test


def fit(key: Array, tossed: Tossed, train: list[Track], method: Any) -> tuple[Tossed, wm.Posterior]:
    """The object under gravity as its flights have it, and the posterior given its landings."""
    flights, rests = zip(*map(tossed.cut, train), strict=True)
    falls = [each[-np.sum(each.time > each.time[-1] - 0.08) :] for each in flights]  # a hand held it before
    if pulls := [-2 * np.polyfit(x.time - x.time[0], x.pose[:, 2], 2)[0] for x in falls if len(x.time) > 3]:
        tossed = replace(tossed, world=replace(tossed.world, gravity=float(np.median(pulls))))
    seconds = min(tossed.seconds, np.median([np.ptp(each.time) for each in rests]))
    stride = max(1, round(seconds / CHECKPOINTS / tossed.world.dt))
    times = stride * tossed.world.dt * np.arange(1, CHECKPOINTS + 1)
    rows = np.stack([each.at(each.time[0] + times).coordinates for each in rests], axis=1)
    markers = jax.jit(jax.vmap(jax.vmap(lambda row: tossed.markers(tossed.at_rest(row).pose))))(rows)
    args = tossed, np.array(list(map(tossed.start, train))), stride
    return tossed, wm.infer(landings, {"markers": markers}, method, key=key, args=args)


def predict(
    key: Array, tossed: Tossed, draws: Values, tracks: list[Track], steps: int
) -> tuple[list[Track], list[Any]]:
    """From each track's flight alone: its median landing, and where the landing of each draw ends."""
    starts, ensemble = np.array(list(map(tossed.start, tracks))), len(draws["error"])
    medians, ends = [], []
    for index, some in enumerate(np.array_split(starts, math.ceil(len(starts) / max(1, 1024 // ensemble)))):
        values = {name: np.repeat(each, len(some), axis=0) for name, each in draws.items()}
        keys = jax.random.split(jax.random.fold_in(key, index), ensemble * len(some))
        args = tossed, values, np.tile(some, (ensemble, 1)), steps
        records = wm.simulate(landing, keys, args, in_axes=(None, 0, 0, None), chunk=128)
        for toss in range(len(some)):
            paths = records["path"][toss :: len(some)][~records["diverged"][toss :: len(some)]]
            median = np.hstack([median_pose(paths[..., :7]), median_angle(paths[..., 7:])])
            medians.append(Track.of(tossed.world.dt * np.arange(steps), median))
            ends.append(paths[:, -1, :2])
    return medians, ends


def study(
    key: Array,
    tossed: Tossed,
    train: list[Track],
    test: dict[str, Track],
    method: Any,
    ensemble: int,
    render: wm.Renderer,
) -> wm.Result:
    """Fit, predict every toss, and size the test tosses' regions by how far the training tosses missed."""
    fit_key, draw_key, predict_key, prior_key = jax.random.split(key, 4)
    tossed, posterior = fit(fit_key, tossed, train, method)
    steps = 1 + math.ceil(min(5, max(np.ptp(tossed.cut(track)[1].time) for track in train)) / tossed.world.dt)
    draws = posterior.sample(draw_key, ensemble)
    medians, ends = predict(predict_key, tossed, draws, [*test.values(), *train], steps)
    known = [(points, track.pose[-1, :2]) for points, track in zip(ends[len(test) :], train, strict=True)]
    regions = dict(zip(test, prediction_regions(ends[: len(test)], known), strict=True))

    paths, pairs = {}, {}
    for (name, track), median in zip(test.items(), medians, strict=False):
        recorded = tossed.cut(track)[1]
        path = replace(median, time=median.time + recorded.time[0])
        if len(recorded.time) > 1:  # a track that ends in flight gets every step, and no score
            pairs[name] = recorded, (path := path.at(recorded.time))
        joints = np.angle(np.exp(1j * path.coordinates[:, 7:]))
        paths[name] = np.column_stack([path.time, path.pose.round(6), joints.round(6)])
    files = {
        "predictions.csv": to_csv(["toss", *"txyz", "qw", "qx", "qy", "qz", *tossed.joints], paths),
        "regions.csv": to_csv(["toss", *Region._fields], {k: np.round(v, 6) for k, v in regions.items()}),
    }
    prior = {name: jax.vmap(x.sample)(jax.random.split(prior_key, 1000)) for name, x in tossed.priors.items()}
    result = _scored(tossed, render, pairs, regions) if pairs else wm.Result({})
    metrics = {"train_tosses": len(train), "test_tosses": len(test), **result.metrics}
    metrics |= {name: np.median(posterior.draws[name]) for name, each in prior.items() if each.ndim == 1}
    metrics["gravity"] = np.linalg.norm(tossed.world.gravity)
    return replace(result, metrics=metrics, posterior=posterior, prior=prior, files=files)


def _scored(
    tossed: Tossed, render: wm.Renderer, pairs: dict[str, tuple[Track, Track]], regions: Values
) -> wm.Result:
    """The metrics and pictures of landings as recorded and as predicted."""
    errors = np.array([path.errors(recorded).mean(axis=0) for recorded, path in pairs.values()])
    errors *= np.repeat([100 / tossed.length, 180 / np.pi], [1, 1 + len(tossed.joints)])
    names = ["position_error_percent", *(f"{name}_error_degrees" for name in ("rotation", *tossed.joints))]
    metrics = dict(zip(names, errors.mean(axis=0), strict=True))
    metrics["region_coverage"] = np.mean([regions[k].contains(pairs[k][0].pose[-1, :2]) for k in pairs])
    metrics["region_radius"] = np.mean([np.sqrt(np.prod(regions[name][2:4])) for name in pairs])

    figure = Figure(figsize=(7, 4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    for name, pair in list(pairs.items())[:6]:
        (x, y, long, short, degrees), start = regions[name], pair[0].pose[0, :2]
        for track, color in zip(pair, ("black", "C0"), strict=True):
            left.plot(*(track.pose[:, :2] - start).T, color=color, lw=1, marker="o", ms=3, markevery=[-1])
        left.add_patch(Ellipse((x, y) - start, 2 * long, 2 * short, angle=degrees, alpha=0.2, lw=0))
    left.set(xlabel="x from the start (m)", ylabel="y (m)", title="The first six tosses", aspect="equal")
    figure.legend(["recorded", "predicted", "90 % region"], loc="outside lower center", ncols=3)
    right.scatter(errors[:, 0], errors[:, 1], s=10)
    right.set(xlabel="position (% of the length)", ylabel="rotation (°)", title="Mean errors of each toss")

    shown = list(pairs.values())[np.argsort(errors[:, 0])[len(errors) // 2]]
    times = np.arange(shown[0].time[0], shown[0].time[-1], tossed.world.dt)[:500]
    rows = np.array([track.at(times).coordinates for track in shown])
    rows[..., :2] -= rows[1, [0, -1], :2].mean(axis=0)  # into the camera's view
    frames = tuple(jax.jit(jax.vmap(jax.vmap(lambda row: render(tossed.at_rest(row)).rgb)))(rows))
    return wm.Result(
        metrics,
        frames=frames,
        animation=np.concatenate(frames, axis=2),
        figures={"Predicted and recorded landings, from above": figure},
        notes="Each test toss is predicted from its flight alone. The frames show the toss of median error, as "
        "recorded and as predicted. So does the animation, from left to right.",
    )
