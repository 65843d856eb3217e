"""The command that runs an experiment."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter


def run(
    config: str,
    /,
    *,
    out: Path,
    seed: int | None = None,
    overrides: Annotated[list[str] | None, Parameter(name="--set")] = None,
    overwrite: bool = False,
    scheduler: str | None = None,
    workers: int | None = None,
) -> None:
    """Run an experiment from a config, and write its metrics, posterior and report to a folder.

    Args:
        config: A YAML file, or the name of a bundled config such as track.
        out: The folder to write.
        seed: The same seed gives the same result. It is 0 unless the config has one.
        overrides: KEY=VALUE, such as method.particles=512 or sweep.seed=[0,1,2]. It can be given many times.
        overwrite: Replace the run that the folder holds.
        scheduler: The address of a Dask scheduler, to spread a sweep over.
        workers: Spread a sweep over a local Dask cluster of this many processes.
    """
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

    from ..config.experiments import load_experiment, sweep_points
    from ..runs import run_to_folder, sweep_to_folder

    overrides = [*(overrides or ()), *([] if seed is None else [f"seed={seed}"])]
    points = sweep_points(config, overrides)
    if not points and (scheduler or workers):
        raise ValueError("--scheduler and --workers spread the runs of a sweep, and this config has no sweep")
    console = Console(stderr=True)
    columns = SpinnerColumn(), "Running", MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=len(points) or 1)
        if points:
            sweep_to_folder(
                config,
                overrides,
                points,
                out,
                overwrite=overwrite,
                scheduler=scheduler,
                workers=workers,
                progress=lambda count: bar.advance(task, count),
            )
        else:
            run_to_folder(load_experiment(config, overrides), out, overwrite=overwrite)
    show_run(out)


def show_run(folder: Path) -> None:
    from ..report.pages import columns, shown
    from ..result import REPORT
    from ..runs import read_metrics

    metrics = read_metrics(folder)
    rows: Sequence[Mapping[str, Any]] = metrics.get("runs", ())
    if isinstance(rows, list):
        lines = [columns(rows), *([shown(row.get(name)) for name in columns(rows)] for row in rows)]
    else:
        lines = [[name, shown(value)] for name, value in metrics.items()]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
    print(f"Report: {folder / REPORT}")
