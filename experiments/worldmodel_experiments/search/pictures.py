"""A search, drawn from above."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Rectangle, Wedge

import worldmodel as wm

from .room import Room

MAX_PANELS = 5


def belief_maps(room: Room, record: dict[str, Any], steps: Sequence[tuple[np.ndarray, ...]]) -> Figure:
    """A panel for each of the last views: where it looked, the belief after it in blue, and the true ball in red."""
    numbered, camera = list(enumerate(steps))[-MAX_PANELS:], room.render.camera
    figure = Figure((2.6 * len(numbered), 2.9), layout="constrained")
    half_angle, limits = (
        np.degrees(np.arctan(camera.width / 2 / camera.fx)),
        room.extent * np.array([-1.9, 1.9]),
    )
    axis = np.unique(room.cells)
    for panel, (number, (view, _, belief)) in enumerate(numbered, start=1):
        axes = figure.add_subplot(1, len(numbered), panel)
        odds = np.exp(belief - belief.max()).reshape(len(axis), -1)
        axes.pcolormesh(axis, axis, np.ma.masked_less(odds, 0.01), cmap="Blues", vmin=0, vmax=1.4, zorder=1.5)
        ahead = np.asarray(wm.pose.rotate(view[3:], np.array([0.0, 0, 1])))
        bearing = np.degrees(np.arctan2(ahead[1], ahead[0]))
        sides = bearing - half_angle, bearing + half_angle
        axes.add_patch(Wedge((view[0], view[1]), 10 * room.extent, *sides, color="gold", alpha=0.15, lw=0))
        for (x, y, heading), (length, depth, _) in zip(record["screens"], room.sizes, strict=True):
            corner, angle = (x - length / 2, y - depth / 2), np.degrees(heading)
            axes.add_patch(
                Rectangle(corner, length, depth, angle=angle, rotation_point="center", color="0.2", lw=0)
            )
        axes.add_patch(Circle(record["place"], 2 * room.radius, fill=False, color="#c1272d", zorder=2))
        axes.set(xlim=limits, ylim=limits, aspect="equal", xticks=[], yticks=[])
        axes.set_title(f"view {number}" if number else "first view", fontsize=10)
    return figure
