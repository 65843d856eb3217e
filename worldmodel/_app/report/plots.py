"""The pictures in a report, as data URLs."""

import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from PIL import Image

from ..._runtime import checks
from ..._runtime.notebook import data_address
from ..._viewing.video import MAX_GIF_FPS, gif

MAX_COLUMNS = 6  # of frames
MAX_PANELS = 24
MAX_FRAMES = 150
LEAST_HEIGHT = 256  # smaller images are enlarged, in whole pixels
PRIOR, POSTERIOR, TRUTH = "#b9bec7", "#2166ac", "#c1272d"


def comparison(observed: ArrayLike, inferred: ArrayLike) -> Figure:
    """A row of each, on one scale, and a row of their differences."""
    observed, inferred = (_images("frames", frames, one_is_enough=True) for frames in (observed, inferred))
    if observed.shape != inferred.shape:
        raise ValueError(
            f"the observed frames have shape {observed.shape}, but the inferred ones {inferred.shape}"
        )
    chosen = np.unique(np.linspace(0, len(observed) - 1, MAX_COLUMNS).round().astype(int))
    observed, inferred = observed[chosen], inferred[chosen]
    painted = _painted(np.concatenate([observed, inferred]), like=observed)
    seen, guessed = np.split(painted, 2)
    if observed.ndim == 3:
        gaps, unit = np.where((observed > 0) & (inferred > 0), 1000 * (observed - inferred), np.nan), "mm"
    else:
        gaps, unit = (seen.astype(float) - guessed).mean(axis=-1), "levels"
    reach = float(np.nanpercentile(abs(gaps), 98)) if np.isfinite(gaps).any() else 0.0

    side_by_side = len(chosen) == 1
    rows, columns = (1, 3) if side_by_side else (3, len(chosen))
    width = min(3.2, 9 / columns)
    size = columns * width + 1.1, rows * width * observed.shape[1] / observed.shape[2] + 0.5
    figure = Figure(size, layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False).reshape(3, -1)
    for column, frame in enumerate(chosen):
        for row, images in enumerate((seen, guessed, gaps)):
            drawn = axes[row, column].imshow(images[column], "RdBu", vmin=-reach or -1, vmax=reach or 1)
            axes[row, column].set(xticks=[], yticks=[])
        axes[0, column].set_title(f"frame {frame}", fontsize=10)
    for first, label in zip(axes[:, 0], ("observed", "inferred", "difference"), strict=True):
        (first.set_title if side_by_side else first.set_ylabel)(label, fontsize=10)
    figure.colorbar(drawn, ax=axes[2], label=unit, pad=0.01)
    return figure


def marginals(
    prior: Mapping[str, ArrayLike], posterior: Mapping[str, np.ndarray], truth: Mapping[str, ArrayLike]
) -> Figure:
    """Histograms of each number, scaled to the same height, since a posterior can be a thousand times narrower."""
    for name in prior.keys() - posterior.keys():
        raise ValueError(
            f"prior names {name!r}, which the posterior lacks. {checks.choices(name, posterior)}"
        )
    panels = [(name, index) for name in prior for index in np.ndindex(posterior[name].shape[1:])][:MAX_PANELS]
    columns = min(4, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = Figure((max(4.5, 2.5 * columns), 1.8 * rows + 0.4), layout="constrained")
    for number, (name, index) in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, columns, number)
        before, after = (np.asarray(draws[name], float)[:, *index] for draws in (prior, posterior))
        for draws, label, color in ((before, "prior", PRIOR), (after, "posterior", POSTERIOR)):
            draws = draws[np.isfinite(draws)]
            low, high = np.quantile(draws, (0.002, 0.998)) if len(draws) else (0, 1)
            bins = int(np.clip(math.sqrt(len(draws)), 5, 20))
            counts, edges = np.histogram(draws, bins, _widened(low, high, least=np.nanstd(before) / 30))
            axes.stairs(counts / max(1, counts.max()), edges, fill=True, color=color, alpha=0.85, label=label)
        if name in truth:
            axes.axvline(float(np.asarray(truth[name])[index]), color=TRUTH, ls="--", lw=1, label="truth")
        title = f"{name}{list(index) if index else ''}\n{after.mean():.3g} ± {after.std():.2g}"
        axes.set_title(title, fontsize=9, parse_math=False)
        axes.tick_params(labelsize=8, left=False, labelleft=False)
        axes.spines[["top", "left", "right"]].set_visible(False)
    entries = {
        label: mark
        for one in figure.axes
        for mark, label in zip(*one.get_legend_handles_labels(), strict=True)
    }
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return figure


def embed(picture: Any) -> str:
    file = io.BytesIO()
    if isinstance(picture, Figure):
        picture.savefig(file, format="png", dpi=110, metadata={"Software": None})
    else:
        _enlarged(_painted(_images("a figure", np.asarray(picture)[None]))[0]).save(file, "png")
    return data_address("png", file)


def embed_animation(video: ArrayLike, dt: float) -> str:
    images = _images("animation", video)
    stride = math.ceil(len(images) / MAX_FRAMES)
    frames = (np.asarray(_enlarged(image)) for image in _painted(images[::stride]))
    return data_address("gif", io.BytesIO(gif(frames, min(MAX_GIF_FPS, 1 / (stride * dt)))))


def _widened(low: float, high: float, least: float) -> tuple[float, float]:
    """A range at least `least` wide, so that a narrow posterior is still visible."""
    margin = max(0.0, (least or 0.1) - (high - low)) / 2
    return low - margin, high + margin


def _images(name: str, given: ArrayLike, one_is_enough: bool = False) -> np.ndarray:
    images = np.asarray(given)
    if one_is_enough and images.ndim == 2 + (images.shape[-1:] == (3,)):
        images = images[None]
    if not images.size or not (images.ndim == 3 or (images.ndim == 4 and images.shape[-1] == 3)):
        raise ValueError(
            f"{name} must be images, (n, height, width) or (n, height, width, 3), not {images.shape}"
        )
    return images


def _painted(images: np.ndarray, like: np.ndarray | None = None) -> np.ndarray:
    """As RGB bytes. Depth runs from red to blue by quantile, so a far floor takes few colours. Missing is black."""
    if images.ndim == 4:
        return images if images.dtype == np.uint8 else (255 * images.clip(0, 1)).astype(np.uint8)
    scale = images if like is None else like
    levels = np.linspace(0, 1, 9)
    depths = np.quantile(scale[scale > 0], levels) if (scale > 0).any() else levels
    colors = colormaps["turbo_r"](np.interp(np.nan_to_num(images), depths, 0.05 + 0.9 * levels), bytes=True)
    return np.where(images[..., None] > 0, colors[..., :3], 0)


def _enlarged(image: np.ndarray) -> Image.Image:
    zoom = max(1, LEAST_HEIGHT // len(image))
    return Image.fromarray(image.repeat(zoom, axis=0).repeat(zoom, axis=1))
