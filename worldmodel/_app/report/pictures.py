"""An animation and a contact sheet of a data set's first episodes."""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image, ImageDraw

from ..._geometry.camera import Camera
from ..._render import renderer
from ..._render.painting import depth_colors, label_colors
from ..._world import World
from ...store import Episodes
from ..config import Config

SHEET, ANIMATION = "contact_sheet.png", "animation.gif"

EPISODES = 6
SHEET_COLUMNS = 5
MAX_FRAMES = 100
HEIGHT = 240  # of one view, in pixels
GAP = 6

Video = np.ndarray  # (steps, height, width, 3) bytes


def draw_pictures(episodes: Episodes, folder: Path) -> list[Path]:
    """Write the pictures to `folder`.

    Each view is the recorded scene, drawn again large, with the images that the episode stored beside it.
    """
    records = episodes[:EPISODES]
    config = Config.model_validate(episodes.manifest["config"])
    camera = config.camera.build()
    replays = _replays(records, config, camera)
    videos = [
        [*replay, *_stored_videos(record, camera)] for replay, record in zip(replays, records, strict=True)
    ]
    if not videos[0]:
        return []

    def view(episode: int, step: int) -> Image.Image:
        flag = ", diverged" if records[episode]["diverged"] else ""
        return _view(videos[episode], step, f"episode {episode}, {step * config.world.dt:.2f} s{flag}")

    folder.mkdir(parents=True, exist_ok=True)
    steps = max(len(video) for video in videos[0])
    moments = np.unique(np.linspace(0, steps - 1, SHEET_COLUMNS).round().astype(int))
    _grid([view(e, step) for e in range(len(records)) for step in moments], len(moments)).save(folder / SHEET)

    stride = math.ceil(steps / MAX_FRAMES)
    first, *rest = (
        _grid([view(e, step) for e in range(len(records))], 3) for step in range(0, steps, stride)
    )
    milliseconds = max(20, 1000 * stride * config.world.dt)  # browsers slow down anything quicker
    first.save(folder / ANIMATION, save_all=True, append_images=rest, duration=milliseconds, loop=0)
    return [folder / SHEET, folder / ANIMATION]


def _replays(records: Sequence[dict[str, Any]], config: Config, camera: Camera) -> list[list[Video]]:
    """For each record, a video of its scenes. There is none if the world cannot be built again."""
    if "scene" not in records[0]:
        return [[] for _ in records]
    try:
        with warnings.catch_warnings(action="ignore"):  # they were given when the run was made
            world = config.world.build([body.build(name) for name, body in config.bodies.items() if body])
        world.restore(records[0]["scene"], 0)
    except (ValueError, OSError, ImportError) as error:
        warnings.warn(
            f"the scenes cannot be drawn again, so only stored images are shown: {error}", stacklevel=2
        )
        return [[] for _ in records]
    with renderer(world, _resized(camera, 2 * HEIGHT), channels=("rgb",)) as render:
        draw = jax.jit(lambda scenes, t: render(world.restore(scenes, t)).rgb)
        return [
            [np.stack([draw(record["scene"], t) for t in range(_steps(record, world))])] for record in records
        ]


def _steps(record: dict[str, Any], world: World) -> int:
    return len(np.atleast_2d(record["scene"][world.names[0]]["position"]))


def _resized(camera: Camera, height: int) -> Camera:
    zoom = height / max(camera.height, camera.width / 3)
    return dataclasses.replace(
        camera,
        width=max(1, round(camera.width * zoom)),
        height=max(1, round(camera.height * zoom)),
        fx=camera.fx * zoom,
        fy=camera.fy * zoom,
        cx=(camera.cx + 0.5) * zoom - 0.5,
        cy=(camera.cy + 0.5) * zoom - 0.5,
    )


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


def _view(videos: Sequence[Video], step: int, caption: str) -> Image.Image:
    """The first video's frame at full height, and the others' in columns of two beside it."""
    main, *others = (Image.fromarray(video[min(step, len(video) - 1)]) for video in videos)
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
    grid = Image.new("RGB", (columns * width + GAP, math.ceil(len(views) / columns) * height + GAP), "white")
    for index, view in enumerate(views):
        row, column = divmod(index, columns)
        grid.paste(view, (GAP + column * width, GAP + row * height))
    return grid
