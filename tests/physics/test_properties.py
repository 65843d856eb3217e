"""What must hold in any scene, over shapes, sizes from 1 mm to 10 m, speeds and mass ratios."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

pytestmark = pytest.mark.optimized

G = 9.81


@pytest.fixture(params=["pile", "assorted"])
def world(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def thrown(world, path):
    """`thrown(height)` gives scenes of bodies thrown at a point this many sizes up, and their sizes."""

    def scenes(height, seed):
        random, count, made = np.random.default_rng(seed), len(world.bodies), []
        sizes = np.geomspace(0.005, 50, {"native": 256, "traced": 4}[path])  # a cube of 1 mm to 10 m
        for size in sizes:
            angles = 2 * np.pi * random.permutation(count) / count
            ring = np.c_[np.cos(angles), np.sin(angles), random.uniform(-0.1, 0.1, count)]
            turns = Rotation.random(count, random_state=random).as_quat(scalar_first=True)
            speed = np.sqrt(G * size) * 10 ** random.uniform(-0.5, 1)
            values = {
                "velocity": speed * (random.normal(0, 0.1, (count, 3)) - ring),
                "angular_velocity": speed / size * random.normal(0, 2, (count, 3)),
                "mass": size**3 * 1000 ** random.uniform(0, random.uniform(), count),
                "friction": random.uniform(0, 1, count),
                "restitution": random.uniform(0, 1, count) * random.integers(2),
            }
            made.append(world.scene(np.c_[size * (0.6 * ring + [0, 0, height]), turns], scale=size, **values))
        return made, sizes

    return scenes


def test_energy_never_grows_and_nothing_ends_inside_anything(
    world, thrown, run, energy, deepest_overlaps, path
):
    scenes, sizes = thrown(0.4, seed=0)
    history = run(world, scenes, {"native": 0.6, "traced": 0.2}[path])
    energies = energy(history, world)
    assert (energies / energies[:, :1]).max() < 1.002
    assert (np.diff(energies) / energies[:, :1]).max() < 0.005
    poses = history.pose[:, -1] / np.c_[np.tile(sizes[:, None], 3), np.ones((len(sizes), 4))][:, None]
    assert deepest_overlaps(world, poses).max() < 3e-3


def test_collisions_keep_momentum_at_any_size(world, thrown, run, momentum):
    scenes, sizes = thrown(0.0, seed=1)
    falling = [
        scene.replace(position=scene.position + np.array([[0, 0, 0.05 + size]]))
        for scene, size in zip(scenes, sizes, strict=True)
    ]
    history = run(world, falling, 0.08)
    clear = ~history.touched_floor.any(axis=(1, 2))
    assert history.touched[clear].any(axis=(1, 2, 3)).mean() > 0.3
    for each, tolerance in zip(momentum(history, world), (1e-5, 0.01), strict=True):
        change = np.linalg.norm(each[:, -1].sum(axis=1) - each[:, 0].sum(axis=1), axis=-1)
        assert (change / np.linalg.norm(each[:, 0], axis=-1).sum(axis=1))[clear].max() < tolerance
