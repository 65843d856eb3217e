"""The command that shows a data set or an experiment's run."""

from pathlib import Path
from typing import Any

from .runs import show_run

PAGE = "scene.html"


def show(
    folder: Path,
    /,
    *,
    out: Path | None = None,
    video: Path | None = None,
    view: bool = False,
    episode: int = 0,
) -> None:
    """Say what a data set holds, and draw an animation and a contact sheet of its first episodes.

    Args:
        folder: What `worldmodel simulate` or `worldmodel run` wrote. For an experiment, it gives the metrics.
        out: Where to put the pictures. By default they go in the folder itself.
        video: Also write every step of those episodes to this .mp4 or .gif file.
        view: Open an episode, or an experiment's posterior, in 3D in a browser. The page is kept as scene.html.
        episode: Which episode --view opens. They count from 0.
    """
    from ..._runtime.extras import require
    from ..._viewing.video import max_fps
    from ...store._manifest import MANIFEST
    from ..result import CONFIG, METRICS

    if episode and not view:
        raise ValueError("--episode chooses what --view opens, so give --view too")
    if view:
        require("viser", "view", "--view")
    if video is not None:
        max_fps(video)  # refuses a wrong name before any work
    if (folder / METRICS).is_file():
        if video is not None or episode:
            raise ValueError(
                f"{folder} holds an experiment's run, which has no episodes for --video or --episode"
            )
        show_run(folder)
        if view:
            _view_posterior(folder, out or folder)
    elif not (folder / MANIFEST).exists() and any((folder / name).exists() for name in (CONFIG, "run-000")):
        raise ValueError(f"{folder} has no {METRICS}: if its run was interrupted, run the same command again")
    else:
        _show_data_set(folder, out or folder, video, episode if view else None)


def _show_data_set(folder: Path, out: Path, video: Path | None, viewed: int | None) -> None:
    from ... import store
    from ..config import Config
    from ..report.pictures import draw_pictures

    episodes = store.open(folder)
    if viewed is not None and viewed not in range(len(episodes)):
        raise ValueError(f"--episode is {viewed}, but {folder} has the episodes 0 to {len(episodes) - 1:,}")
    manifest, first = episodes.manifest, episodes[0]
    print(
        f"{len(episodes):,} episodes of {manifest['config'].get('episode')}, seed {manifest['seed']}. Each holds:"
    )
    for name, value in first.items():
        print(f"  {name:<14} {_describe(value)}")
    pictures = draw_pictures(episodes, out, video)
    print("Pictures:", ", ".join(map(str, pictures)) or "none, as there are no scenes or images to draw")
    if viewed is not None:
        _view(Config.model_validate(manifest["config"]), manifest["files"], episodes[viewed], out)
    elif pictures and video is None:
        print("For a video, add --video FILE.mp4. To look around in 3D, add --view.")


def _view_posterior(folder: Path, out: Path) -> None:
    from ..._runtime import yaml_text
    from ..._runtime.files import read_text
    from ...inference import Posterior
    from ..config.schema import ExperimentConfig
    from ..result import CONFIG, POSTERIOR

    posterior = Posterior.load(folder / POSTERIOR)
    config, _ = yaml_text.load(read_text(folder / CONFIG, yaml_text.MAX_BYTES))
    _view(ExperimentConfig.model_validate(config), {}, posterior, out)


def _view(config: Any, files: dict[str, str], what: Any, out: Path) -> None:
    from ..._viewing.viewer import open_page, view
    from ..config.stored import world_of

    view(world_of(config, files), what, camera=config.camera.build(), path=out / PAGE)
    print(f"In 3D: {out / PAGE}")
    open_page(out / PAGE)


def _describe(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(value)
    return f"{value.dtype} {value.shape}" if hasattr(value, "dtype") else type(value).__name__
