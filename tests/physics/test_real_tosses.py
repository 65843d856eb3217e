"""Tosses of a real cube, from ContactNets (Pfrommer, Halm and Posa, CoRL 2020)."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import worldmodel as wm

EDGE = 0.1048


@pytest.mark.optimized
def test_tosses_are_predicted_with_the_documented_parameters(data, run):
    table = np.loadtxt(data / "cube_tosses" / "test.csv", delimiter=",", skiprows=1)
    tosses = [table[table[:, 0] == toss, 2:] for toss in np.unique(table[:, 0])]
    # A toss starts at the last frame in which no corner can reach the table.
    tosses = [rows[max(np.argmax(rows[:, 2] <= EDGE / 2 * np.sqrt(3)) - 1, 0) :] for rows in tosses]

    world = wm.World(
        [wm.Body.box("cube", [EDGE] * 3, mass=0.37, friction=0.18, restitution=0.125)], dt=1 / 148
    )
    scenes = [
        world.scene(rows[:1, :7], velocity=rows[:1, 7:10], angular_velocity=rows[:1, 10:], inertia=0.00081)
        for rows in tosses
    ]
    predicted = run(world, scenes, max(map(len, tosses)) / 148, whole=True).pose[:, :, 0]

    errors = []
    for rows, poses in zip(tosses, predicted, strict=True):
        poses = poses[: len(rows)]
        ours, real = (Rotation.from_quat(x[:, 3:7], scalar_first=True) for x in (poses, rows))
        distance = np.linalg.norm(poses[:, :3] - rows[:, :3], axis=1)
        errors.append((distance.mean() / EDGE, np.degrees((ours.inv() * real).magnitude()).mean()))
    position, rotation = np.mean(errors, axis=0)
    print(f"position {position:.1%} of the edge, rotation {rotation:.1f}°")
    assert position < 0.14
    assert rotation < 20
