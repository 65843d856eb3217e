"""Pictures of a data set: an animation, a contact sheet and a video of its first episodes."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image, ImageDraw

from ..._geometry.camera import Camera
from ..._render import Backdrop, Light, renderer
from ..._render.painting import depth_colors, label_colors
from ..._viewing.video import max_fps, write_video
from ...store import Episodes
from ..config import Config
from ..config.comparison import Digests
from ..config.stored import world_of

SHEET, ANIMATION = "contact_sheet.png", "animation.gif"

EPISODES = 6
SHEET_COLUMNS = 5
MAX_FRAMES = 100
HEIGHT = 240  # of one view, in pixels
GAP = 6

Video = np.ndarray  # (steps, height, width, 3) bytes


def draw_pictures(episodes: Episodes, folder: Path, video: Path | None = None) -> list[Path]:
    """Write the pictures to `folder`. The animation skips steps if there are many, and `video` does not.

    Each view is the recorded scene, drawn again large, with the images that the episode stored beside it.
    """
    records = episodes[:EPISODES]
    config = Config.model_validate(episodes.manifest["config"])
    camera, dt = config.camera.build(), config.world.dt
    stored = [_stored_videos(record, camera) for record in records]
    with _redrawing(records[0], config, episodes.manifest["files"], camera) as redraw:
        if redraw is None and not stored[0]:
            return []
        scenes = 0 if redraw is None else _steps(records[0])
        steps = max([scenes, *map(len, stored[0])])

        def view(episode: int, step: int) -> Image.Image:
            record = records[episode]
            images = [] if redraw is None else [np.asarray(redraw(record, min(step, scenes - 1)))]
            images += [each[min(step, len(each) - 1)] for each in stored[episode]]
            flag = ", diverged" if record["diverged"] else ""
            return _view(images, f"episode {episode}, {step * dt:.2f} s{flag}")

        def animate(path: Path, stride: int, palette: Image.Image | None = None) -> Path:
            stride = max(stride, math.ceil(1 / dt / max_fps(path)))
            grids = (
                _grid([view(e, step) for e in range(len(records))], 3) for step in range(0, steps, stride)
            )
            if palette is not None:
                grids = (
                    grid.quantize(palette=palette, dither=Image.Dither.NONE).convert("RGB") for grid in grids
                )
            write_video(map(np.asarray, grids), path, 1 / (stride * dt))
            return path

        folder.mkdir(parents=True, exist_ok=True)
        moments = np.unique(np.linspace(0, steps - 1, SHEET_COLUMNS).round().astype(int)).tolist()
        sheet = _grid([view(e, step) for e in range(len(records)) for step in moments], len(moments))
        sheet.save(folder / SHEET)
        # With one palette for all its frames, a GIF does not flicker, and stores only what moves.
        palette = sheet.resize((600, 500), Image.Resampling.NEAREST).quantize(
            method=Image.Quantize.MAXCOVERAGE, kmeans=2000
        )
        written = [folder / SHEET, animate(folder / ANIMATION, math.ceil(steps / MAX_FRAMES), palette)]
        return written if video is None else [*written, animate(video, 1)]


@contextmanager
def _redrawing(
    record: dict[str, Any], config: Config, files: Digests, camera: Camera
) -> Iterator[Callable[..., Any] | None]:
    """Yields a function that draws one row of a record's scenes, or None if there are none that it could draw."""
    world = None
    try:
        if "scene" in record:
            (world := world_of(config, files)).restore(record["scene"], 0)
    except (ValueError, OSError, ImportError) as error:
        warnings.warn(
            f"the scenes cannot be drawn again, so only stored images are shown: {error}", stacklevel=2
        )
        world = None
    if world is None:
        yield None
        return
    zoom = 2 * HEIGHT / max(camera.height, camera.width / 3)
    large = camera.resized(max(1, round(camera.width * zoom)), max(1, round(camera.height * zoom)))
    shadows = config.renderer_options.get("shadows") is True
    with renderer(world, large, channels=("rgb",), shadows=shadows) as render:
        draw = jax.jit(lambda scenes, t, appearance: render(world.restore(scenes, t), **appearance).rgb)
        yield lambda record, t: draw(record["scene"], t, _appearance(record))


def _appearance(record: dict[str, Any]) -> dict[str, Any]:
    """The light and the backdrop, if the episode recorded all the fields of either as a site of that name."""
    kinds = (("light", Light, "direction", 1), ("backdrop", Backdrop, "floor_angle", 0))
    return {
        name: kind(**site)
        for name, kind, field, axes in kinds
        if isinstance(site := record.get(name), dict)
        and site.keys() == vars(kind()).keys()
        and np.ndim(site[field]) == axes  # and not one for each step
    }


def _steps(record: dict[str, Any]) -> int:
    return len(np.atleast_2d(next(iter(record["scene"].values()))["position"]))


def _stored_videos(record: dict[str, Any], camera: Camera) -> list[Video]:
    """The sites that have the camera's shape, in colours that suit their kind."""
    size, videos = (camera.height, camera.width), []
    for value in record.values():
        if not isinstance(value, np.ndarray):
            continue
        if value.shape[-3:] == (*size, 3) and value.ndim <= 4 and value.dtype == np.uint8:
            videos.append(value.reshape(-1, *size, 3))
        elif value.shape[-2:] == size and value.ndim <= 3:
            paint = depth_colors if value.dtype.kind == "f" else label_colors
            videos.append(paint(value.reshape(-1, *size)))
    return videos


def _view(images: Sequence[np.ndarray], caption: str) -> Image.Image:
    """The first image at full height, and the others in columns of two beside it."""
    main, *others = map(Image.fromarray, images)
    width = round(main.width * HEIGHT / main.height)
    view = Image.new("RGB", (width + math.ceil(len(others) / 2) * (width // 2), HEIGHT), "white")
    smooth = Image.Resampling.LANCZOS if main.height > HEIGHT else Image.Resampling.NEAREST
    view.paste(main.resize((width, HEIGHT), smooth))
    for index, image in enumerate(others):
        column, row = divmod(index, 2)
        small = image.resize((max(1, width // 2), HEIGHT // 2), Image.Resampling.NEAREST)
        view.paste(small, (width + column * small.width, row * small.height))
    ImageDraw.Draw(view).text(
        (6, 4), caption, fill="white", font_size=13, stroke_width=1.5, stroke_fill="black"
    )
    return view


def _grid(views: Sequence[Image.Image], columns: int) -> Image.Image:
    columns = min(columns, len(views))
    width, height = views[0].width + GAP, views[0].height + GAP
    across = columns * width + GAP
    size = (
        across + across % 2,
        math.ceil(len(views) / columns) * height + GAP,
    )  # even, as video players prefer
    grid = Image.new("RGB", size, "white")
    for index, view in enumerate(views):
        row, column = divmod(index, columns)
        grid.paste(view, (GAP + column * width, GAP + row * height))
    return grid
