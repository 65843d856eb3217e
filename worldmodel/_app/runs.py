"""Run an experiment, or a sweep of them, into a folder."""

import csv
import io
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import yaml

from .cluster import task_runner
from .config import LoadedConfig
from .config.experiments import Point, load_experiment
from .report import pages
from .result import CONFIG, METRICS, OWN_FILES, POSTERIOR, REPORT, Result

FORMAT_VERSION = 1
TABLE = "comparison.csv"


def run_to_folder(config: LoadedConfig, folder: Path, *, overwrite: bool) -> dict[str, Any]:
    """Returns the metrics. What the folder held is replaced only once the experiment has succeeded."""
    _prepare(folder, overwrite)
    with warnings.catch_warnings(record=True) as caught, config.episode() as experiment:
        result = experiment()
    if not isinstance(result, Result):
        raise TypeError(
            f"{config.resolved['experiment']} must return a wm.Result, not {type(result).__name__}"
        )
    concerns = list(dict.fromkeys(str(warning.message) for warning in caught))
    for concern in concerns[: pages.MAX_CONCERNS]:
        warnings.warn(concern, stacklevel=2)

    for name in OWN_FILES:
        (folder / name).unlink(missing_ok=True)
    _write(folder / CONFIG, _config_text(config))
    for name, content in result.files.items():
        _write(folder / name, content)
    if result.posterior is not None:
        result.posterior.save(folder / POSTERIOR)
    _write(folder / METRICS, _json(result.metrics))
    dt = config.resolved["world"]["dt"]
    _write(folder / REPORT, pages.run_page(_title(config), result, concerns, _config_text(config), dt))
    return dict(result.metrics)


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
) -> list[dict[str, Any]]:
    """Returns a row for each run. Runs that an interrupted sweep had finished are kept."""
    configs = [load_experiment(name, overrides, point) for point in points]  # all are checked before any runs
    homes = [folder.resolve() / f"run-{index:03}" for index in range(len(points))]
    resumes = (homes[0].is_dir() and not (folder / METRICS).exists()) and not overwrite
    if not resumes:
        _prepare(folder, overwrite)

    def is_done(index: int) -> bool:
        if not resumes or not (homes[index] / REPORT).exists():
            return False
        before, now = (homes[index] / CONFIG).read_text(encoding="utf-8"), _config_text(configs[index])
        for old, new in zip_longest(before.splitlines(), now.splitlines(), fillvalue=""):
            if old != new:
                raise ValueError(
                    f"{folder} holds part of another sweep, which had `{old}` where this has `{new}`: "
                    "choose another --out, or --overwrite"
                )
        return True

    left = [(points[index], homes[index]) for index in range(len(points)) if not is_done(index)]
    (folder / METRICS).unlink(missing_ok=True)
    progress(len(points) - len(left))
    with task_runner(scheduler, workers) as run:
        for _ in run(partial(_run_point, name, tuple(overrides), Path.cwd()), left):
            progress(1)

    found = [read_metrics(home) for home in homes]
    rows = [
        {"run": home.name, **point}
        | {f"{k} (metric)" if k in ("run", *point) else k: v for k, v in own.items()}
        for home, point, own in zip(homes, points, found, strict=True)
    ]
    _write(folder / TABLE, _csv(rows))
    _write(folder / REPORT, pages.sweep_page(_title(configs[0]), rows, list(points[0])))
    _write(folder / METRICS, _json({"runs": rows}))
    return rows


def _run_point(name: str, overrides: Sequence[str], cwd: Path, task: tuple[Point, Path]) -> None:
    point, home = task
    try:
        run_to_folder(load_experiment(name, overrides, point, cwd), home, overwrite=True)
    except Exception as error:
        error.add_note(f"in {home.name} of the sweep, with {', '.join(f'{k}={v}' for k, v in point.items())}")
        raise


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


def _prepare(folder: Path, overwrite: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    names = {file.name for file in folder.iterdir() if not file.name.startswith(".")}
    if names and "run-000" not in names and not _is_ours(folder / CONFIG):
        raise ValueError(
            f"{folder} holds files that are not an experiment's: choose an empty folder for --out"
        )
    if names and not overwrite:
        raise ValueError(
            f"{folder} already holds a run: choose another --out, or replace it with --overwrite"
        )


def _is_ours(config: Path) -> bool:
    return config.is_file() and config.read_bytes().startswith(b"# As it was run")


def _title(config: LoadedConfig) -> str:
    where = config.resolved["experiment"].rpartition(":")[0]
    return str(Path(where).stem if where.endswith(".py") else where.rpartition(".")[2])


class _Dumper(yaml.SafeDumper):
    def analyze_scalar(self, scalar: str) -> Any:
        """Text such as 1e3 needs quotes in YAML 1.2, which PyYAML does not know."""
        analysis = super().analyze_scalar(scalar)
        if self.event.tag.endswith(":str") and not scalar[:1].isalpha() and scalar[:1] != "/":  # type: ignore[union-attr]
            analysis.allow_block_plain = analysis.allow_flow_plain = False
        return analysis


def _config_text(config: LoadedConfig) -> str:
    first = {key: config.resolved[key] for key in ("format_version", "experiment", "seed")}
    text = yaml.dump(
        first | config.resolved, Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True
    )
    digests = "".join(f"# SHA-256 of {json.dumps(file)}: {digest}\n" for file, digest in config.files.items())
    return (
        f"# As it was run, with every default filled in. `worldmodel run` takes this file.\n{text}{digests}"
    )


def _json(values: Mapping[str, Any]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **values}, indent=2, ensure_ascii=False) + "\n"


def _csv(rows: Sequence[Mapping[str, Any]]) -> str:
    def inert(value: Any) -> Any:
        """A spreadsheet would take such text for a formula."""
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

    text, columns = io.StringIO(), pages.columns(rows)
    csv.writer(text).writerows(
        map(inert, line) for line in [columns, *(map(row.get, columns) for row in rows)]
    )
    return text.getvalue()


def _write(path: Path, content: str | bytes) -> None:
    partial_file = path.with_name(f".{path.name}.partial")
    partial_file.write_bytes(content.encode() if isinstance(content, str) else content)
    partial_file.replace(path)
