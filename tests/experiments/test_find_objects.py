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
    """Scored here by the benchmark's rule. Object 1 is four-fifths hidden, and object 20 is not there at all."""
    bare = tmp_path / "lmo"
    shutil.copytree(
        data / "lmo", bare, ignore=shutil.ignore_patterns("scene_gt*"), copy_function=shutil.copyfile
    )
    (bare / "models").chmod(0o755)
    shutil.copyfile(data / "desk_video/models/obj_000001.ply", bare / "models/obj_000020.ply")
    targets = json.loads((bare / "test_targets_bop19.json").read_text())
    (bare / "test_targets_bop19.json").write_text(json.dumps([*targets, targets[0] | {"obj_id": 20}]))
    assert "recall" not in experiment("find_objects", f"data.bop={bare}")

    rows = {
        int(row["obj_id"]): row
        for row in csv.DictReader((tmp_path / "out/results.csv").read_text().splitlines())
    }
    errors, scores = {}, {number: float(row["score"]) for number, row in rows.items()}
    for truth in json.loads((data / "lmo/test/000002/scene_gt.json").read_text())["3"]:
        number = truth["obj_id"]
        vertices = trimesh.load_mesh(data / f"lmo/models/obj_{number:06}.ply").vertices
        turn, shift = (
            np.array(rows[number][a].split(), float) - truth[b]
            for a, b in (("R", "cam_R_m2c"), ("t", "cam_t_m2c"))
        )
        errors[number] = np.linalg.norm(vertices @ turn.reshape(3, 3).T + shift, axis=1).mean()
    assert max(errors[number] for number in (5, 8, 11)) < 15
    assert min(scores[5], scores[8]) > 0.5
    assert errors[1] < 10 or scores[1] < 0.5
    assert scores[20] < 0.1
