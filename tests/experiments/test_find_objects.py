import csv
import json
import shutil

import numpy as np
import trimesh


def test_simulated_clutter(experiment):
    metrics = experiment("find_objects", "parameters.scenes=1")
    assert metrics["half_visible"] >= 3
    assert metrics["recall_half_visible"] >= 0.75
    assert metrics["mean_error_of_correct_mm"] < 4


def test_a_real_frame_without_its_annotations(experiment, data, tmp_path):
    """Scored here by the benchmark's rule, the mean distance between the mesh's vertices in the two poses."""
    bare = shutil.copytree(
        data / "lmo", tmp_path / "lmo", ignore=shutil.ignore_patterns("scene_gt*", "mask*")
    )
    metrics = experiment("find_objects", f"data.bop={bare}")
    assert "recall" not in metrics

    truths = {
        each["obj_id"]: each for each in json.loads((data / "lmo/test/000002/scene_gt.json").read_text())["3"]
    }
    errors, scores = {}, {}
    for row in csv.DictReader((tmp_path / "out/results.csv").read_text().splitlines()):
        number = int(row["obj_id"])
        vertices, truth = trimesh.load_mesh(data / f"lmo/models/obj_{number:06}.ply").vertices, truths[number]
        turn, shift = (
            np.array(row[a].split(), float) - truth[b] for a, b in (("R", "cam_R_m2c"), ("t", "cam_t_m2c"))
        )
        errors[number] = np.linalg.norm(vertices @ turn.reshape(3, 3).T + shift, axis=1).mean()
        scores[number] = float(row["score"])
    assert max(errors[number] for number in (5, 8, 11)) < 15
    assert min(scores[5], scores[8]) > 0.5
    assert errors[1] < 10 or scores[1] < 0.5
