"""Default settings on three tasks of the simulation-based inference benchmark (Lueckmann et al. 2021).

Run it with `uv run --with scikit-learn`. It reads the observations and reference samples from
$WORLDMODEL_DATA/sbibm/TASK/NUMBER/. The score is how often a classifier tells our draws from the reference
ones (C2ST), so 0.5 is perfect.
"""

import argparse
import os
import time
from pathlib import Path

import inference_models as models
import jax
import numpy as np

import worldmodel as wm

TASKS = {
    "two_moons": (models.two_moons, wm.Amortized(10_000, ["theta"]), (2,)),
    "gaussian_linear": (models.gaussian_linear, wm.Amortized(10_000), (10,)),
    "slcp": (models.slcp, wm.SMC(), (4, 2)),
}


def read(path):
    return np.loadtxt(path, delimiter=",", skiprows=1)


def two_sample_accuracy(reference, draws):
    """With the benchmark's classifier: two hidden layers of ten units for each dimension, and five folds."""
    from sklearn import model_selection, neural_network

    points = (np.vstack([reference, draws]) - reference.mean(axis=0)) / reference.std(axis=0)
    is_ours = np.arange(len(points)) >= len(reference)
    classifier = neural_network.MLPClassifier([10 * points.shape[1]] * 2, max_iter=10_000, random_state=1)
    folds = model_selection.KFold(5, shuffle=True, random_state=1)
    return model_selection.cross_val_score(classifier, points, is_ours, cv=folds).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument(
        "--save", type=Path, help="write the draws to this folder as CSV, and do not score them"
    )
    options = parser.parse_args()
    for task in options.tasks:
        model, method, shape = TASKS[task]
        for folder in sorted((Path(os.environ["WORLDMODEL_DATA"]) / "sbibm" / task).iterdir()):
            start, observed = time.perf_counter(), {"x": read(folder / "observation.csv").reshape(shape)}
            posterior = wm.infer(model, observed, method, key=jax.random.key(0))
            method, seconds = posterior.network or method, time.perf_counter() - start
            draws = posterior.sample(jax.random.key(1), 10_000)["theta"]
            if options.save:
                np.savetxt(options.save / f"{task}-{folder.name}.csv", draws, delimiter=",", header="theta")
                print(f"{task} {folder.name}: {seconds:.3f} s, {posterior.diagnostics}", flush=True)
            else:
                score = two_sample_accuracy(read(folder / "reference_posterior_samples.csv.bz2"), draws)
                print(f"{task} {folder.name}: C2ST {score:.3f}, {seconds:.3f} s", flush=True)
