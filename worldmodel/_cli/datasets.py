"""The commands that make a data set and show one."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter


def simulate(
    config: str,
    /,
    *,
    episodes: int,
    out: Path,
    seed: int = 0,
    overrides: Annotated[list[str] | None, Parameter(name="--set")] = None,
    overwrite: bool = False,
) -> None:
    """Simulate episodes from a config into a folder. The same command again finishes a broken run.

    Args:
        config: A YAML file, or the name of a bundled config such as tabletop.
        episodes: How many to simulate.
        out: The folder to write.
        seed: Each episode's key follows from this and its number.
        overrides: KEY=VALUE, such as camera.width=128. It can be given many times.
        overwrite: Replace the run that the folder holds.
    """
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from .._config import load_config
    from .._datasets import simulate_to_folder

    loaded = load_config(config, overrides or ())
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Compiling", total=None)

        def advance(count: int) -> None:
            bar.update(task, advance=count, total=episodes, description="Simulating" if count else None)

        simulated, diverged = simulate_to_folder(
            loaded, out, episodes=episodes, seed=seed, overwrite=overwrite, progress=advance
        )
    kept = f", beside {episodes - simulated:,} that were already there" if simulated < episodes else ""
    print(f"Wrote {simulated:,} episodes to {out}{kept}.")
    if diverged:
        print(f"{diverged:,} of them diverged, and have their 'diverged' flag set.")
    print(f"To look at them: worldmodel show {shlex.quote(str(out))}")


def show(folder: Path, /, *, out: Path | None = None) -> None:
    """Say what a run holds, and draw an animation and a contact sheet of its first episodes.

    Args:
        folder: What `worldmodel simulate` wrote.
        out: Where to put the pictures. By default they go in the folder itself.
    """
    from .. import store
    from .._report.pictures import draw_pictures

    episodes = store.open(folder)
    manifest, first = episodes.manifest, episodes[0]
    print(
        f"{len(episodes):,} episodes of {manifest['config'].get('episode')}, seed {manifest['seed']}. Each holds:"
    )
    for name, value in first.items():
        print(f"  {name:<14} {_describe(value)}")
    pictures = draw_pictures(episodes, out or folder)
    print("Pictures:", ", ".join(map(str, pictures)) or "none, as there are no scenes or images to draw")


def _describe(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(value)
    return f"{value.dtype} {value.shape}" if hasattr(value, "dtype") else type(value).__name__
