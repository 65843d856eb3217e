"""Configs of experiments: their seed, method and data, and sweeps over any of their values."""

import dataclasses
import inspect
import itertools
import math
import typing
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax

from ..._runtime import checks
from ...inference import NUTS, SMC, SVI, Amortized, Grid, Laplace
from .loading import SUPPLIED, LoadedConfig, build, digests, parameters_of, resolve_paths
from .schema import ExperimentConfig
from .sources import Source

METHODS = {method.__name__: method for method in (SMC, NUTS, SVI, Amortized, Grid, Laplace)}
MAX_RUNS = 1000

Point = dict[str, Any]  # one run of a sweep: a value for each dotted key


def sweep_points(name: str, overrides: Sequence[str]) -> list[Point]:
    """Every combination of the sweep's values. A config without a sweep has none."""
    source = Source(name, overrides)
    with source.errors_at("sweep"):
        axes = dict(_flat(source.data.get("sweep") or {}))
        if (runs := math.prod(map(len, axes.values()))) > MAX_RUNS:
            raise ValueError(f"a sweep may have {MAX_RUNS:,} runs at most, but this has {runs:,}")
        for key in axes.keys() & {override.partition("=")[0].strip() for override in overrides}:
            raise ValueError(
                f"{key} is swept, so the one value given for it would be ignored: set sweep.{key}"
            )
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()) if axes]


def load_experiment(
    name: str, overrides: Sequence[str] = (), point: Point | None = None, cwd: Path | None = None
) -> LoadedConfig:
    """As `load_config`, for an experiment at one point of its sweep."""
    source = Source(name, overrides, cwd)
    if "episode" in source.data and "experiment" not in source.data:
        raise ValueError(f"{name} names an episode, not an experiment: use `worldmodel simulate`")
    for key, value in (point or {}).items():
        place = tuple(key.split("."))
        source.put(place, value, "sweep", from_file=not source.is_overridden(("sweep", *place)))
    config = source.validate(ExperimentConfig)
    loaded = build(source, config, "experiment", (*SUPPLIED, "key", "method", "data"))

    function, resolved = loaded.function, {k: v for k, v in loaded.resolved.items() if k != "sweep"}
    wanted = inspect.signature(function).parameters
    given: dict[str, Any] = {"key": jax.random.key(config.seed)} if "key" in wanted else {}
    files = loaded.files
    if "method" in wanted:
        given["method"], resolved["method"] = _method(source)
    if "data" in wanted:
        given["data"], resolved["data"], paths = _data(function.func, source)
        files = files | digests(paths)
    for section in ("method", "data"):
        if section not in wanted and resolved.pop(section):
            with source.errors_at(section):
                raise ValueError(f"{config.experiment} has no argument {section!r}, so this would be ignored")
    return dataclasses.replace(loaded, resolved=resolved, files=files, function=partial(function, **given))


def _flat(sweep: Any, prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    if not isinstance(sweep, dict):
        raise ValueError(f"should hold keys and lists of values, such as seed: [0, 1, 2], not {sweep!r:.80}")
    for key, values in sweep.items():
        if isinstance(values, dict):
            yield from _flat(values, f"{prefix}{key}.")
        elif isinstance(values, list) and values:
            yield prefix + key, values
        elif values is not None:
            raise ValueError(f"{prefix}{key} needs a list of values, such as [1, 2], not {values!r:.80}")


def _method(source: Source) -> tuple[Any, dict[str, Any]]:
    name = (source.data.get("method") or {}).pop("name", "SMC")
    with source.errors_at("method", "name"):
        if not isinstance(name, str) or name not in METHODS:
            raise ValueError(f"unknown method {name!r}. {checks.choices(name, METHODS)}")
    options = source.validate(
        parameters_of(METHODS[name], ("proposal", "step_proposal", "kernels")), ("method",)
    )
    with source.errors_at("method"):
        return METHODS[name](**dict(options)), {"name": name} | options.model_dump(mode="json")


def _data(function: Callable[..., Any], source: Source) -> tuple[Any, dict[str, Any], list[Path]]:
    """An instance of the dataclass that the `data` argument is annotated with, its values, and its paths."""
    kind = typing.get_type_hints(function).get("data")
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        with source.errors_at("experiment"):
            raise ValueError(
                "annotate the argument `data` with a dataclass, whose fields are the keys of data"
            )
    values = source.validate(parameters_of(kind, ()), ("data",))
    paths = list(resolve_paths(values, ("data",), source))
    for path in paths:
        if not path.exists():
            with source.errors_at("data", next((key for key, value in values if value == path), "")):
                raise FileNotFoundError(f"there is no file or folder {path}")
    return kind(**dict(values)), values.model_dump(mode="json", fallback=repr), paths
