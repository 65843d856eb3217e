"""How well the fitted model predicts, and which of its values the logs could not tell apart."""

from typing import Any

import numpy as np
import numpyro.distributions as dist
from matplotlib.figure import Figure

import worldmodel as wm
from worldmodel.recordings import Log, to_csv


def predictions(world: wm.World, logs: list[Log], after: list[Any], before: list[Any]) -> tuple[Any, Figure]:
    """Each joint's error with the fitted values and with the file's own, and a plot of the first segments."""
    metrics, figure = {}, Figure(figsize=(9, 0.6 + 1.5 * len(world.joint_names)), layout="constrained")
    grid = figure.subplots(len(world.joint_names), min(3, len(logs)), squeeze=False, sharex="col")
    recorded = np.vstack([log.position for log in logs])
    for joint, (name, row) in enumerate(zip(world.joint_names, grid, strict=True)):
        turns = world.scene(joint_velocity={name: 1.0}).angular_velocity.any()
        unit, factor = ("degrees", 180 / np.pi) if turns else ("mm", 1000)
        for suffix, paths in (("", after), ("_unfitted", before)):
            errors = (np.vstack(paths) - recorded)[~np.isnan(recorded[:, joint]), joint]
            errors = np.angle(np.exp(1j * errors)) if turns else errors
            metrics[f"{name}_rms_{unit}{suffix}"] = factor * np.sqrt(np.mean(errors**2))
        for axes, log, *paths in zip(row, logs, before, after, strict=False):
            for path, style in zip((paths[0], log.position, paths[1]), ("C1:", "k", "C0--"), strict=True):
                axes.plot(log.time, factor * path[:, joint], style, lw=1)
        row[0].set_ylabel(f"{name} ({unit})", parse_math=False)
    figure.legend(["the file's values", "recorded", "fitted"], loc="outside upper center", ncols=3)
    figure.supxlabel("time (s)", fontsize=10)
    return metrics, figure


def misfits(world: wm.World, logs: list[Log], noise: np.ndarray) -> list[str]:
    """Names the joints whose errors in the fit are well above their logs' scatter from one row to the next."""
    # A third difference of white noise has 20 times its variance, and its median size is 0.6745 deviations.
    jerks = np.vstack([np.diff(log.position, 3, axis=0) for log in logs])
    scatter = np.nanmedian(abs(jerks), axis=0) / (0.6745 * np.sqrt(20)) + 1e-6
    ratios = zip(world.joint_names, noise / scatter, strict=True)
    poor = ", ".join(f"{name} ({ratio:.0f}×)" for name, ratio in ratios if ratio >= 2)
    causes = "The model lacks something there or a prior is far off, so their values may be biased."
    return [f"The fit's errors are well above the logs' noise in {poor}. {causes}"] if poor else []


def parameters(priors: dict[str, Any], draws: dict[str, np.ndarray]) -> tuple[list[str], Figure, str]:
    """Sentences, a chart and a table of how far the logs narrow each value: alone, and with the others known."""
    names, standard, centers = [], [], []
    for name, prior in priors.items():
        names += [f"{name}.{axis}" for axis in "xyz"] if prior.batch_shape else [name]
        is_positive = isinstance(prior, dist.LogNormal)
        numbers = np.log(draws[name]) if is_positive else draws[name]
        centers.append(np.exp(prior.loc) if is_positive else prior.loc)
        standard.append((numbers - np.asarray(prior.loc)) / np.asarray(prior.scale))
    covariance = np.atleast_2d(np.cov(np.column_stack(standard).T))
    # Each is a share of the prior's deviation. `alone` is what would be left if all the other values were known.
    left, alone = np.diag(covariance) ** 0.5, np.diag(np.linalg.pinv(covariance)) ** -0.5
    tied = (left > 0.3) & (alone < left / 3)
    lists = [
        ("The logs pin down", left <= 0.3),
        ("They leave much of the prior's doubt in", (left > 0.3) & ~tied),
    ]
    lists += [("They fix only combinations of these values, which they cannot tell apart", tied)]
    notes = [f"{words}: {', '.join(np.array(names)[which])}." for words, which in lists if which.any()]

    figure = Figure(figsize=(7, 1 + 0.18 * len(names)), layout="constrained")
    axes = figure.subplots()
    axes.barh(range(len(names)), left, color="#b9bec7", label="as inferred")
    axes.plot(alone, range(len(names)), "C0o", ms=3, label="if all the others were known")
    axes.set_yticks(range(len(names)), names, fontsize=8, parse_math=False)
    axes.set(xscale="log", xlabel="posterior deviation / prior deviation", ylim=(len(names), -1))
    figure.legend(loc="outside upper center", ncols=2)
    values = np.quantile(np.column_stack([draws[name] for name in priors]), [0.5, 0.05, 0.95], axis=0)
    rows = dict(zip(names, np.c_[values.T, left, np.hstack(centers)], strict=True))
    notes.append(
        "parameters.csv has the values. A gyration is the spread of a link's mass along an axis, in metres."
    )
    return notes, figure, to_csv(["name", "fitted", "5%", "95%", "share_of_prior", "prior"], rows)
