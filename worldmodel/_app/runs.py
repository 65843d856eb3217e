"""Run an experiment, or a sweep of them, into a folder.

A folder has one writer at a time, and its files change in one transaction, once the new ones are all on the disk.
A sweep's runs are each committed as they finish, so that an interrupted sweep can resume. One that is to replace
something else collects its runs in the staging folder until the last has finished.
"""

import csv
import io
import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from .._runtime import yaml_text
from .._runtime.files import (
    FolderUpdate,
    explain_full_disk,
    read_file_lists,
    read_text,
    write_file,
    write_file_lists,
)
from .cluster import task_runner
from .config import LoadedConfig
from .config.comparison import first_difference
from .config.experiments import Point, load_experiment
from .config.loading import digests
from .report import pages
from .result import CONFIG, METRICS, POSTERIOR, REPORT, Result

FORMAT_VERSION = 1
TABLE = "comparison.csv"
EXTRA_FILES = (
    ".worldmodel-files.json"  # lists `Result.files`, so that --overwrite can tell them from the user's
)

_RUN_PATTERN = "run-[0-9][0-9][0-9]"
_CONFIG_HEADING = "# As it was run"
_DIGEST = re.compile(r'^# SHA-256 of (".*"): (\w+)$', re.MULTILINE)
_REFUSAL = "choose another --out, or replace it with --overwrite"


def run_to_folder(config: LoadedConfig, folder: Path, *, overwrite: bool) -> None:
    """What the folder held is replaced only once the experiment has succeeded and its files are written."""
    with _updating(folder) as update:
        is_same = _is_run(folder) and not _difference(folder, config)
        if is_same and update.recovered and _is_finished(folder):
            return  # the same command was killed while it moved its files in
        old = _own_files(folder)
        if old and not overwrite and (_is_finished(folder) or not is_same):
            raise FileExistsError(f"{folder} already holds a run: {_REFUSAL}")

        result, messages = _run(config)
        text = _config_text(config)
        contents = {**result.files, CONFIG: text, METRICS: _json(result.metrics)}
        try:
            dt = config.resolved["world"]["dt"]
            contents[REPORT] = pages.run_page(_title(config), result, messages, text, dt)
        finally:
            # A mistake in a figure must not cost hours of results, unless keeping them would cost the old run.
            if REPORT in contents or not old:
                _commit_run(update, result, contents, old)


def sweep_to_folder(
    name: str,
    overrides: Sequence[str],
    points: Sequence[Point],
    folder: Path,
    *,
    overwrite: bool,
    scheduler: str | None,
    workers: int | None,
    progress: Callable[[int], None],
) -> None:
    """Runs that an interrupted sweep had finished are kept, if their config and files are unchanged."""
    runs = {f"run-{index:03}": point for index, point in enumerate(points)}
    configs = {run: load_experiment(name, overrides, point) for run, point in runs.items()}  # checks them all

    with _updating(folder) as update:
        conflict, finished = _sweep_conflict(folder, configs), _is_finished(folder)
        if update.recovered and finished and not conflict and len(_run_folders(folder)) == len(runs):
            return  # the same command was killed while it moved its files in
        if (conflict or finished) and not overwrite:
            held = "already holds a run" if finished else f"holds part of another run ({conflict})"
            raise FileExistsError(f"{folder} {held}: {_REFUSAL}")

        replaces = bool(conflict or finished)
        parent = (update.staging if replaces else folder).resolve()
        done = {
            run.name
            for run in _run_folders(parent)
            if run.name in runs and _is_finished(run) and not _difference(run, configs[run.name])
        }
        progress(len(done))
        left = [(point, parent / run) for run, point in runs.items() if run not in done]
        with task_runner(scheduler, workers) as run_tasks:
            for _ in run_tasks(partial(_run_point, name, tuple(overrides), Path.cwd()), left):
                progress(1)

        rows = [_row(parent / run, point) for run, point in runs.items()]
        summary = {
            TABLE: _csv(rows),
            REPORT: pages.sweep_page(_title(configs["run-000"]), rows, list(points[0])),
            METRICS: _json({"runs": rows}),
        }
        with explain_full_disk(folder, "Finished runs are kept"):
            for file, content in summary.items():
                write_file(update.staging / file, content)
            staged = [f"{run}/{file}" for run in runs if replaces for file in _own_files(parent / run)]
            update.commit(add=[*staged, *summary], remove=_own_files(folder) if replaces else [])


def read_metrics(folder: Path) -> dict[str, Any]:
    try:
        metrics = json.loads((folder / METRICS).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{folder / METRICS} is damaged: {error}") from None
    version = metrics.pop("format_version", None) if isinstance(metrics, dict) else None
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{folder / METRICS} has format version {version}, but this release reads {FORMAT_VERSION}"
        )
    return dict(metrics)


def _run(config: LoadedConfig) -> tuple[Result, list[str]]:
    """The experiment's result, and the warnings that it raised."""
    with warnings.catch_warnings(record=True) as caught, config.episode() as experiment:
        result = experiment()
    if not isinstance(result, Result):
        raise TypeError(
            f"{config.resolved['experiment']} must return a wm.Result, not {type(result).__name__}"
        )
    messages = list(dict.fromkeys(str(warning.message) for warning in caught))
    for message in messages[: pages.MAX_WARNINGS]:
        warnings.warn(message, stacklevel=2)
    return result, messages


def _run_point(name: str, overrides: Sequence[str], cwd: Path, task: tuple[Point, Path]) -> None:
    point, folder = task
    try:
        run_to_folder(load_experiment(name, overrides, point, cwd), folder, overwrite=True)
    except Exception as error:
        values = ", ".join(f"{key}={value}" for key, value in point.items())
        error.add_note(f"in {folder.name} of the sweep, with {values}")
        raise


def _commit_run(
    update: FolderUpdate, result: Result, contents: Mapping[str, str | bytes], old: list[str]
) -> None:
    update.discard()
    try:
        with explain_full_disk(update.folder, "What it held is unchanged"):
            if result.posterior is not None:
                result.posterior.save(update.staging / POSTERIOR)
            if result.files:
                write_file_lists(update.staging / EXTRA_FILES, files=list(result.files))
            for name in sorted(contents):
                write_file(update.staging / name, contents[name])
            update.commit(add=_own_files(update.staging)[::-1], remove=old)
    finally:
        update.discard()


@contextmanager
def _updating(folder: Path) -> Iterator[FolderUpdate]:
    """Lock a folder that is empty or holds a run or a sweep."""
    if folder.is_file():
        raise FileExistsError(f"{folder} is a file, but --out names a folder")
    with FolderUpdate(folder) as update:
        if not update.lock.exclusive:
            warnings.warn(
                f"{folder} has no locks (flock), so a second writer would go unnoticed", stacklevel=2
            )
        if not _own_files(folder) and any(map(_is_visible, folder.iterdir())):
            raise FileExistsError(
                f"{folder} holds files that are not an experiment's: choose an empty folder for --out"
            )
        yield update


def _is_visible(path: Path) -> bool:
    """A run's folder counts only if it has visible files, since a sweep may have been killed before its first."""
    if path.match(_RUN_PATTERN) and path.is_dir():
        return any(map(_is_visible, path.iterdir()))
    return not path.name.startswith(".")


def _own_files(folder: Path) -> list[str]:
    """The files that a run or a sweep wrote, as relative paths. The metrics, which mark it as finished, are first."""
    names = [f"{run.name}/{name}" for run in _run_folders(folder) for name in _own_files(run)]
    if names:
        names = [METRICS, REPORT, TABLE, *names]
    if _is_run(folder):
        extra = read_file_lists(folder / EXTRA_FILES, "files")[0] if (folder / EXTRA_FILES).exists() else []
        names = [METRICS, REPORT, POSTERIOR, *extra, EXTRA_FILES, CONFIG, *names]
    return [name for name in dict.fromkeys(names) if (folder / name).is_file()]


def _run_folders(sweep: Path) -> list[Path]:
    """A sweep's runs, after completing or removing whatever a killed writer left in them."""
    folders = sorted(path for path in sweep.glob(_RUN_PATTERN) if path.is_dir())
    for folder in folders:
        with FolderUpdate(folder) as update:
            update.discard()
        with suppress(OSError):
            folder.rmdir()  # only if it is empty
    return [folder for folder in folders if _is_run(folder)]


def _is_run(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and (folder / CONFIG).read_bytes().startswith(_CONFIG_HEADING.encode())


def _is_finished(folder: Path) -> bool:
    return (folder / METRICS).is_file() and (folder / REPORT).is_file()


def _sweep_conflict(folder: Path, configs: Mapping[str, LoadedConfig]) -> str | None:
    """Why the finished runs in the folder are not part of this sweep, if they are not."""
    if _is_run(folder):
        return "it is not a sweep"
    for run in _run_folders(folder):
        if run.name not in configs:
            return f"this sweep has no {run.name}"
        if _is_finished(run) and (change := _difference(run, configs[run.name])):
            return f"in {run.name}, {change}"
    return None


def _difference(folder: Path, config: LoadedConfig) -> str | None:
    """How the run in a folder differs from this config, judged by the files that the run lists."""
    try:
        text = read_text(folder / CONFIG, yaml_text.MAX_BYTES)
        resolved, _ = yaml_text.load(text)
        listed = {json.loads(path): digest for path, digest in _DIGEST.findall(text)}
    except ValueError as error:
        return f"its {CONFIG} cannot be read: {error}"
    before, now = ({Path(path).name for path in files} for files in (listed, config.files))
    files = {path: digest for path, digest in config.files.items() if Path(path).name in before}
    files |= digests(Path(path) for path in listed if Path(path).name not in now)  # imported during a run
    return first_difference(resolved, listed, config.resolved, files)


def _title(config: LoadedConfig) -> str:
    where = config.resolved["experiment"].rpartition(":")[0]
    return str(Path(where).stem if where.endswith(".py") else where.rpartition(".")[2])


def _config_text(config: LoadedConfig) -> str:
    first = {key: config.resolved[key] for key in ("format_version", "experiment", "seed")}
    return (
        f"{_CONFIG_HEADING}, with every default filled in. `worldmodel run` takes this file.\n"
        + yaml_text.dump(first | config.resolved)
        + "".join(f"# SHA-256 of {json.dumps(path)}: {digest}\n" for path, digest in config.files.items())
    )


def _row(run: Path, point: Point) -> dict[str, Any]:
    settings = {"run": run.name, **point}
    metrics = read_metrics(run).items()
    return settings | {f"{name} (metric)" if name in settings else name: value for name, value in metrics}


def _json(values: Mapping[str, Any]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **values}, indent=2, ensure_ascii=False) + "\n"


def _csv(rows: Sequence[Mapping[str, Any]]) -> str:
    def escaped(value: Any) -> Any:
        """A spreadsheet would take such text for a formula."""
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

    text, columns = io.StringIO(), pages.columns(rows)
    csv.writer(text).writerows(
        map(escaped, line) for line in [columns, *(map(row.get, columns) for row in rows)]
    )
    return text.getvalue()
