"""`find_objects` and `track`, on simulated clutter and on real frames.

clutter   recall, and the calibration of scores, with one more target in each scene that it lacks
video     a simulated video: whole, with only every fifth frame, and with ten frames blanked
real      both experiments on the BOP data sets under WORLDMODEL_DATA, and their speed
sliding   whether `track` gives honest intervals for friction
"""

import argparse
import csv
import json
import os
import shutil
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from worldmodel.perception import _features
from worldmodel_experiments import find_objects, track
from worldmodel_experiments.bop.simulated import write_dataset

TARGETS = "test_targets_bop19.json"


def table(result, name):
    rows = list(csv.DictReader(result.files[name].splitlines()))
    return {key: np.array([row[key] for row in rows], float) for key in rows[0] if key not in ("R", "t")}


def with_strangers(source, folder, meshes, every=1):
    """A copy in which some images have one more target, which is a mesh from elsewhere. Its id is from 1000."""
    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    (folder / "models").chmod(0o755)
    targets = json.loads((source / TARGETS).read_text())
    images = sorted({(each["scene_id"], each["im_id"]) for each in targets})[::every]
    for index, mesh in enumerate(meshes):
        shutil.copyfile(mesh, folder / f"models/obj_{1000 + index:06}.ply")
    for index in range(max(len(images), len(meshes))):
        (scene, image), number = images[index % len(images)], 1000 + index % len(meshes)
        targets.append({"scene_id": scene, "im_id": image, "obj_id": number, "inst_count": 1})
    (folder / TARGETS).write_text(json.dumps(targets))
    return folder


def find(folder):
    result = find_objects.run(jax.random.key(0), find_objects.Data(folder))
    found, errors = table(result, "results.csv"), table(result, "errors.csv")
    absent, shows = found["score"][found["obj_id"] >= 1000], errors["visible"] >= 0.5
    _, image, counts = np.unique(
        found["scene_id"] * 1e6 + found["im_id"], return_inverse=True, return_counts=True
    )
    print(
        f"correct: {errors['correct'][shows].sum():.0f} of {shows.sum()} half visible, "
        f"{errors['correct'].sum():.0f} of {len(shows)} in all, "
        f"off by {np.median(errors['error_mm'][errors['correct'] > 0]):.1f} mm; "
        f"{np.median(found['time'] / counts[image]):.2f} s an object"
    )
    print(
        f"absent: {(absent < 0.1).sum()} of {len(absent)} score under 0.1, and the highest is {absent.max():.2f}",
        flush=True,
    )
    return errors, absent


def clutter(options, folder):
    write_dataset(folder / "own", options.seed, options.scenes)
    write_dataset(folder / "other", options.seed + 1, 0)
    errors, absent = find(
        with_strangers(folder / "own", folder / "both", sorted(folder.glob("other/models/*.ply"))[:10])
    )
    for sensor, name in enumerate(("structured light", "stereo")):
        own = errors["correct"][(errors["scene_id"] % 2 == sensor) & (errors["visible"] >= 0.5)]
        print(f"{name}: {own.sum():.0f} of {len(own)} half visible")
    scores, correct = np.append(errors["score"], absent), np.append(errors["correct"], 0 * absent)
    bins = np.minimum(5 * scores, 4).astype(int)
    print(f"calibration error {np.abs(np.bincount(bins, scores - correct)).sum() / len(scores):.3f}")
    for own in (bins == index for index in np.unique(bins)):
        print(
            f"  {own.sum()} with a mean score of {scores[own].mean():.2f}: {correct[own].mean():.0%} correct"
        )


def follow(source, folder):
    targets = json.loads((source / TARGETS).read_text())
    for name in ("whole", "every fifth", "blanked"):
        copy = shutil.copytree(source, folder / name, copy_function=shutil.copyfile)
        kept = [each for each in targets if name != "every fifth" or each["im_id"] % 5 == 0]
        (copy / TARGETS).write_text(json.dumps(kept))
        for file in copy.glob("test/*/*/00002?.*") if name == "blanked" else ():
            Image.fromarray(0 * np.asarray(Image.open(file))).save(file)
        _features._features.cache_clear()  # or frames that were seen before cost less
        result = track.targets.run(jax.random.key(0), copy)
        errors = table(result, "errors.csv")
        shows = (errors["visible"] >= 0.5) & ((errors["im_id"] // 10 != 2) | (name != "blanked"))
        print(
            f"{name}: {errors['correct'][shows].sum():.0f} of {shows.sum()} correct, off by "
            f"{np.median(errors['error_mm'][shows]):.1f} mm; {result.metrics['frames_per_second']:.1f} frames/s; "
            f"wrong in frames {np.unique(errors['im_id'][shows & (errors['correct'] == 0)]).astype(int).tolist()}",
            flush=True,
        )


def video(options, folder):
    write_dataset(folder / "video", options.seed, 1, 40)
    follow(folder / "video", folder)


def real(options, folder):
    if "WORLDMODEL_DATA" not in os.environ:
        print("This needs WORLDMODEL_DATA.")
        return
    lmo, desk = (Path(os.environ["WORLDMODEL_DATA"]) / name for name in ("lmo", "desk_video"))
    follow(desk, folder)
    errors, _ = find(with_strangers(lmo, folder / "lmo", list(desk.glob("models/*.ply"))))
    print(
        *map("object {:.0f}: {} mm, score {}".format, errors["obj_id"], errors["error_mm"], errors["score"]),
        sep="\n",
    )
    errors, _ = find(with_strangers(desk, folder / "desk", sorted(lmo.glob("models/*.ply")), every=8))
    print(f"scores: at least {errors['score'].min():.2f}, and {np.median(errors['score']):.2f} at the median")


def sliding(options, folder):
    from worldmodel._app.config.experiments import load_experiment

    held, widths = [], []
    with load_experiment("track").episode() as experiment:
        for key in jax.random.split(jax.random.key(options.seed), options.trials):
            result = experiment(key=key)
            low, high = np.quantile(result.posterior.draws["friction"], (0.05, 0.95), axis=0)
            held.append((low <= result.truth["friction"]) & (result.truth["friction"] <= high))
            widths.append(high - low)
            print({name: round(value, 3) for name, value in result.metrics.items()}, flush=True)
    print(
        f"90 % intervals hold {np.sum(held)} of {np.size(held)} frictions, and are {np.median(widths):.3f} wide"
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (real, clutter, video, sliding)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--scenes", type=int, default=20)
    parser.add_argument("--trials", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0, help="the settings were chosen on seeds 100 to 102")
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    for part in options.parts:
        print(f"== {part}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            parts[part](options, Path(folder))
