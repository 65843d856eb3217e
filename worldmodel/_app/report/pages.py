"""An experiment's report: one HTML file that needs nothing else, not even scripts."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from ...inference import Posterior
from ..result import Result
from . import plots

MAX_WARNINGS = 10


def run_page(title: str, result: Result, warnings: Sequence[str], config: str, dt: float) -> str:
    posterior, pictures = result.posterior, []
    if result.frames is not None:
        pictures.append(("Observed against inferred", plots.embed(plots.comparison(*result.frames))))
    if result.animation is not None:
        pictures.append(("Animation", plots.embed_animation(result.animation, dt)))
    if posterior is not None and result.prior:
        figure = plots.marginals(result.prior, posterior.draws, result.truth)
        numbers = sum(posterior.draws[name][0].size for name in result.prior)
        some = (
            f", for the first {plots.MAX_PANELS} of {numbers} numbers" if numbers > plots.MAX_PANELS else ""
        )
        pictures.append((f"Prior against posterior{some}", plots.embed(figure)))
    pictures += [(caption, plots.embed(figure)) for caption, figure in result.figures.items()]
    own = [] if posterior is None else posterior.diagnostics.get("warnings", [])
    return _fill(
        "run.html",
        title=title,
        result=result,
        pictures=pictures,
        diagnostics=[] if posterior is None else _diagnostics(posterior),
        warnings=list(dict.fromkeys([*own, *warnings]))[:MAX_WARNINGS],
        config=config,
    )


def sweep_page(title: str, rows: Sequence[Mapping[str, Any]], swept: Sequence[str]) -> str:
    return _fill("sweep.html", title=title, rows=rows, swept=swept, over_seeds=_over_seeds(rows, swept))


def _diagnostics(posterior: Posterior) -> list[str]:
    """A sentence for each diagnostic that the posterior has."""
    found = {name: value for name, value in posterior.diagnostics.items() if value is not None}
    sentences = [
        f"The posterior is {posterior._count:,} draws from {found.get('method', 'an unnamed method')}."
    ]
    templates = {
        "effective_size": "At worst, they were worth {:,.0f} independent ones.",
        "distinct": "Every site has at least {:,} distinct values.",
        "acceptance": "Of the last moves, {:.0%} were accepted.",
        "r_hat": "The largest R-hat is {:.3f}. Chains that agree give under 1.05.",
        "divergences": "There were {:,} divergences. Any at all can bias the draws.",
    }
    sentences += [text.format(found[name]) for name, text in templates.items() if name in found]
    if posterior.log_evidence is not None:
        sentences.append(f"The log evidence is about {posterior.log_evidence:,.1f}.")
    return sentences


def columns(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def shown(value: Any) -> str:
    if value is None:
        return "–"
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1e4 else f"{value:,.0f}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _over_seeds(rows: Sequence[Mapping[str, Any]], swept: Sequence[str]) -> list[dict[str, Any]]:
    """For each setting, the mean and deviation of every number."""
    settings = [key for key in swept if key != "seed"]
    groups = defaultdict(list)
    for row in rows:
        groups[json.dumps([row[key] for key in settings])].append(row)
    summary = []
    for group in groups.values() if "seed" in swept else ():
        line = {key: group[0][key] for key in settings}
        for name in columns(group):
            values: list[Any] = [row.get(name) for row in group]
            if name not in swept and len(values) > 1 and all(isinstance(v, int | float) for v in values):
                line[name] = f"{shown(float(np.mean(values)))} ± {np.std(values, ddof=1):.2g}"
        summary.append(line)
    return summary


def _fill(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


@cache  # a sweep fills the same templates for every run
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters.update(shown=shown, columns=columns)
    packages = ("worldmodel", "jax", "numpyro")
    environment.globals["versions"] = ", ".join(f"{name} {version(name)}" for name in packages)
    return environment
