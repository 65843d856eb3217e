"""Find a hidden ball, choosing each view by the information that it is expected to give."""

import itertools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Rectangle, Wedge
from pydantic import Field, PositiveFloat, PositiveInt

import worldmodel as wm
from worldmodel.queries import clearance, expected_information, visibility
from worldmodel_renderers.shapes import Box, Sphere

STRATEGIES = ("informed", "random", "random_useful")
CONFIDENCE = 0.95  # the ball is found once this share of the draws is within its radius of their median
REDUNDANCY = 2.0  # the ball is never exactly in the middle of a cell
DRAWS = 64  # from the posterior, to weigh a view with
USEFUL = 0.05  # nats: more than a view gives if all draws predict the same image


@dataclass(frozen=True, eq=False)
class Room:
    """`screens` is always an x, y and heading for each box, and `place` is the ball's x and y."""

    render: wm.Renderer
    radius: float
    sizes: np.ndarray
    extent: float
    cells: int
    depth_noise: float
    outliers: float

    def episode(self, views: Array) -> None:
        reach = np.tile([self.extent, self.extent, np.pi], (len(self.sizes), 1))
        screens = numpyro.sample("screens", dist.Uniform(-reach, reach).to_event(2))
        place = numpyro.sample("place", dist.Uniform(-self.extent, self.extent).expand([2]).to_event(1))
        wm.record(scene := self.scene(screens, place))
        numpyro.factor("fits", jnp.log(self.has_space(scene, slack=2**0.5 * self.extent / self.cells)))

        def look(carry: None, t: Array) -> None:
            numpyro.sample("depth", self.sensor(screens, views[t], place))

        wm.rollout(look, None, len(views))

    def sensor(self, screens: Any, view: Any, place: Any) -> wm.DepthNoise:
        depth = self.render(self.scene(screens, place), view).depth
        return wm.DepthNoise(depth, self.depth_noise, outliers=self.outliers, redundancy=REDUNDANCY)

    @partial(jax.jit, static_argnums=0)
    def scene(self, screens: Array, place: Array) -> wm.Scene:
        x, y, heading = jnp.vstack([jnp.append(place, 0), screens]).T
        z = np.append(self.radius, self.sizes[:, 2] / 2)
        turns = wm.pose.quaternion_from_rotation_vector(jnp.outer(heading, jnp.array([0, 0, 1])))
        return self.render.world.scene(wm.pose.make(jnp.column_stack([x, y, z]), turns))

    @partial(jax.jit, static_argnums=0)
    def has_space(self, scene: wm.Scene, slack: float = 0.0) -> Array:
        """Whether the ball touches no screen. A cell needs slack, as it may have space away from its middle."""
        gap = clearance(self.render.world, scene.position[:1], self.radius, ignore=scene.names[0])
        return gap(scene) > -slack

    @partial(jax.jit, static_argnums=0)
    def information(self, screens: Array, views: Array, places: Array, key: Array) -> Array:
        """What each view is expected to tell. Leaving out the outliers makes this several times faster."""

        def sensor(view: Array, place: Array) -> dist.Normal:
            return dist.Normal(self.sensor(screens, view, place).depth, self.depth_noise)

        return jax.lax.map(lambda view: expected_information(partial(sensor, view), places, key=key), views)


def search(room: Room, views: np.ndarray, truth: Any, strategy: str, key: Array) -> dict[int, wm.Posterior]:
    """The views that were taken, each with the posterior after it. `truth` holds the image of every view."""
    posteriors, grid = {}, wm.inference.Grid(room.cells)
    order = np.arange(len(views))  # the views taken so far come first
    for count in range(1, len(views) + 1):
        key, infer_key, choice_key = jax.random.split(key, 3)
        seen = {"screens": truth["screens"], "depth": truth["depth"][order[:count]]}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The grid is too coarse")  # to know the cell is enough
            posterior = wm.infer(room.episode, seen, grid, key=infer_key, args=(views[order],))
        posteriors[order[count - 1]], places = posterior, posterior.draws["place"]
        near = np.linalg.norm(places - np.median(places, axis=0), axis=1) <= room.radius
        if near.mean() >= CONFIDENCE or count == len(views):
            break
        scores = np.asarray(jax.random.uniform(choice_key, order.shape))
        if strategy != "random":
            information = np.asarray(room.information(truth["screens"], views, places[:DRAWS], choice_key))
            scores = information if strategy == "informed" else scores + (information > USEFUL)
        order[count:] = sorted(order[count:], key=scores.__getitem__, reverse=True)
    return posteriors


def run(
    key: Array,
    render: wm.Renderer,
    scenes: PositiveInt = 100,
    extent: PositiveFloat = 1.2,
    cells: Annotated[int, Field(ge=2, le=256)] = 48,
    stations: PositiveInt = 12,
    pans: Annotated[tuple[float, ...], Field(min_length=1)] = (-20, 0, 20),
    depth_noise: PositiveFloat = 0.01,
    outliers: Annotated[float, Field(gt=0, lt=1)] = 0.01,
) -> wm.Result:
    """Search the same scenes by each strategy, with the same images, inference and rule for stopping."""
    ball, *boxes = (body.shape for body in render.world.bodies)
    sizes = np.array([box.size for box in boxes if isinstance(box, Box)])
    if not isinstance(ball, Sphere) or not 0 < len(sizes) == len(boxes):
        raise ValueError("search needs bodies that are a sphere to find, and then at least one box")
    if (width := 2 * extent / cells) > ball.radius:
        raise ValueError(f"{cells} cells are {width:.3g} m wide, more than the ball's radius: use more")
    room = Room(render, ball.radius, sizes, extent, cells, depth_noise, outliers)
    views = np.array([render.camera.pose, *ring_of_views(extent, stations, pans)])
    scenes_key, key = jax.random.split(key)

    truths, rows, correct, longest = with_ball_hidden(room, views, scenes_key), [], [], 0
    for number, truth, scene_key in zip(range(scenes), truths, jax.random.split(key, scenes), strict=False):
        searches = [search(room, views, truth, strategy, scene_key) for strategy in STRATEGIES]
        answers = np.array([np.median([*each.values()][-1].draws["place"], axis=0) for each in searches])
        correct.append(np.linalg.norm(answers - truth["place"], axis=1) < ball.radius)
        rows.append([number, *(len(each) - 1 for each in searches)])
        if len(searches[0]) > longest:
            longest, shown = len(searches[0]), (number, truth, searches[0], answers[0])

    metrics: dict[str, Any] = {"scenes": scenes}
    for strategy, mean, share in zip(STRATEGIES, np.mean(rows, 0)[1:], np.mean(correct, 0), strict=True):
        metrics |= {f"{strategy}_views": mean, f"{strategy}_correct": share}
    metrics["views_saved"] = 1 - metrics["informed_views"] / max(metrics["random_views"], 1 / scenes)
    number, truth, posteriors, answer = shown
    seen = truth["depth"][taken := list(posteriors)]
    table = "".join(",".join(map(str, row)) + "\n" for row in np.vstack([["scene", *STRATEGIES], rows]))
    return wm.Result(
        metrics,
        posterior=posteriors[taken[-1]],
        prior={"place": posteriors[0].draws["place"]},
        truth={"place": truth["place"]},
        frames=(seen, np.array([room.sensor(truth["screens"], view, answer).depth for view in views[taken]])),
        animation=np.repeat(seen, max(1, round(1 / render.world.dt)), axis=0),
        figures={"The posterior after each view, from above": plot_search(room, views, truth, posteriors)},
        files={"views.csv": table},
        notes=[
            "Views are counted after the first. An answer is correct within the ball's radius of the truth.",
            f"The pictures show scene {number}, the longest informed search. Its prior is the first view's posterior.",
        ],
    )


def ring_of_views(extent: float, stations: int, pans: tuple[float, ...]) -> Iterator[Any]:
    """Camera poses at about the height of a screen, all around the room."""
    for bearing, pan in itertools.product(2 * np.pi * np.arange(stations) / stations, np.radians(pans)):
        eye = extent * np.array([1.8 * np.cos(bearing), 1.8 * np.sin(bearing), 0.4])
        ahead = -np.array([np.cos(bearing + pan), np.sin(bearing + pan), 0.2])
        yield wm.Camera.look_at(eye.tolist(), (eye + ahead).tolist(), 1, 1).pose


def with_ball_hidden(room: Room, views: np.ndarray, key: Array, batch: int = 256) -> Iterator[dict[str, Any]]:
    """Episodes in which the ball touches no screen, and the first view shows none of it."""
    world, visible = room.render.world, visibility(room.render, room.render.world.names[0])
    restore = jax.jit(lambda record: world.restore(record["scene"], 0))
    for number in itertools.count():
        keys = jax.random.split(jax.random.fold_in(key, number), batch)
        records = wm.unstack(wm.simulate(room.episode, keys, (views,)))
        if not (hidden := [each for each in records if visible(each) == 0 and room.has_space(restore(each))]):
            raise ValueError(f"the ball was hidden in none of {batch} scenes: enlarge the boxes")
        yield from hidden


def plot_search(room: Room, views: np.ndarray, truth: Any, posteriors: dict[int, wm.Posterior]) -> Figure:
    """For each of the last five views: where it looked, the draws after it in blue, and the true ball in red."""
    panels, camera = list(enumerate(posteriors))[-5:], room.render.camera
    figure = Figure((2.6 * len(panels), 2.9), layout="constrained")
    half_angle, limits = np.arctan(camera.width / 2 / camera.fx), room.extent * np.array([-1.9, 1.9])
    for axes, (number, view) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        x, y, _ = wm.pose.rotate(views[view, 3:], np.array([0.0, 0, 1]))
        angles = np.degrees(np.arctan2(y, x) + np.array([-half_angle, half_angle]))
        axes.add_patch(Wedge(views[view, :2].tolist(), limits[1] * 4, *angles, fc="gold", alpha=0.15))
        axes.plot(*posteriors[view].draws["place"].T, ".", color="#2166ac", ms=1)
        for (*middle, heading), size in zip(truth["screens"], room.sizes[:, :2], strict=True):
            turn: dict[str, Any] = {"angle": np.degrees(heading), "rotation_point": "center"}
            axes.add_patch(Rectangle(middle - size / 2, *size, **turn, color="0.2", lw=0, zorder=3))
        axes.add_patch(Circle(truth["place"], 2 * room.radius, fill=False, color="#c1272d", zorder=4))
        axes.set(xlim=limits, ylim=limits, aspect="equal", xticks=[], yticks=[])
        axes.set_title(f"view {number}" if number else "first view", fontsize=10)
    return figure
