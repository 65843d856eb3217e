"""The commands that make a data set and export one."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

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
    shard: str | None = None,
    shard_size: int | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
    no_verify: bool = False,
) -> None:
    """Simulate episodes from a config into a folder. The same command again resumes it, and repairs damage.

    Args:
        config: A YAML file, or the name of a bundled config such as tabletop.
        episodes: How many to simulate.
        out: The folder to write.
        seed: Each episode's key follows from this and its number.
        overrides: KEY=VALUE, such as camera.width=128. It can be given many times.
        overwrite: Replace the data set that the folder holds.
        shard: I/N, for job I of an array of N that share the folder. I counts from 0.
        shard_size: Episodes in each file. By default 1,024, or fewer if that would pass 1 GiB.
        scheduler: The address of a Dask scheduler, whose workers share this file system.
        workers: Start a local Dask cluster of this many processes.
        no_verify: Check only the length and structure of the shards that are there, not all their data.
    """
    from ..datasets.simulation import simulate_to_folder

    with _progress("Simulating") as advance:
        done = simulate_to_folder(
            config,
            overrides or (),
            out,
            episodes=episodes,
            seed=seed,
            overwrite=overwrite,
            job=shard,
            shard_size=shard_size,
            verify=not no_verify,
            scheduler=scheduler,
            workers=workers,
            progress=advance,
        )
    kept = done.share - done.simulated
    print(
        f"Wrote {done.simulated:,} episodes to {out}"
        + (f", beside {kept:,} that were already there." if kept else ".")
    )
    if done.diverged:
        print(f"{done.diverged:,} of them diverged, and have their 'diverged' flag set.")
    if not done.share:
        print(
            f"There are more jobs than shards ({done.shards:,}): a smaller --shard-size would use them all."
        )
    if done.missing:
        print(f"{done.missing:,} of the {done.shards:,} shards are still to come from the other jobs.")
    else:
        print(f"To look at them: worldmodel show {shlex.quote(str(out))}")


def export(
    folder: Path, /, *, format: Literal["bop", "jsonl"], out: Path, episodes: int | None = None
) -> None:
    """Write a data set's frames in the BOP layout, or its scenes as JSON Lines.

    Args:
        folder: What `worldmodel simulate` wrote.
        format: bop gives images, masks, poses and models. jsonl gives a line for each step of each episode.
        out: A new folder for bop, or a new file for jsonl.
        episodes: Export only the first so many.
    """
    from ..datasets import exports

    with _progress("Exporting") as advance:
        count, scenes = exports.export(folder, out, format, episodes=episodes, progress=advance)
    print(f"Wrote {scenes:,} {'frames' if format == 'bop' else 'scenes'} of {count:,} episodes to {out}.")


@contextmanager
def _progress(doing: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal. Yields a function of the count just done and the total."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Preparing", total=None)
        yield lambda count, total: bar.update(task, advance=count, total=total, description=doing)
