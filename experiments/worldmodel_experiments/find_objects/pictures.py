"""What the search found, for the report."""

import numpy as np
from matplotlib.figure import Figure

from .drawing import draw, rays
from .models import Model
from .observations import Observation
from .search import Estimate


def inferred_depth(models: dict[int, Model], estimates: list[Estimate], seen: Observation) -> np.ndarray:
    """The largest plane, and the objects that are more likely right than wrong."""
    depth = np.full(seen.depth.shape, np.inf)
    for plane in seen.planes[:1]:
        nearness = -rays(seen.camera, *np.indices(depth.shape)) @ plane[:3] / plane[3]
        np.divide(1, nearness, out=depth, where=nearness > 1 / seen.depth.max())
    for estimate in estimates:
        if estimate.confidence > 0.5:
            (_, rows, columns), shown = draw(
                models[estimate.object_id].body, seen.camera, estimate.pose[None]
            )
            np.minimum.at(depth, (rows, columns), shown.points[:, 2])
    return np.where(np.isfinite(depth), depth, 0)


def outlined(models: dict[int, Model], estimates: list[Estimate], seen: Observation) -> Figure:
    """The frame, with a green outline where the search is confident and an orange one where it is not."""
    figure = Figure(figsize=(6.4, 6.4 * seen.camera.height / seen.camera.width))
    axes = figure.add_axes((0, 0, 1, 1), xticks=[], yticks=[])
    shaded = np.repeat(abs(seen.normals[..., 2:]), 3, axis=-1).clip(0, 1)
    axes.imshow(shaded if seen.commonness is None else seen.colors)
    for estimate in estimates:
        (_, rows, columns), _ = draw(models[estimate.object_id].body, seen.camera, estimate.pose[None])
        if not len(rows):
            continue
        mask, color = np.zeros(seen.depth.shape), "lime" if estimate.confidence > 0.5 else "orange"
        mask[rows, columns] = 1
        axes.contour(mask, [0.5], colors=color, linewidths=1)
        label = f"{estimate.object_id}: {estimate.confidence:.2f}"
        box = {"facecolor": "black", "alpha": 0.6, "pad": 1, "linewidth": 0}
        axes.text(columns.mean(), rows.min() - 6, label, color=color, size=8, ha="center", bbox=box)
    return figure
