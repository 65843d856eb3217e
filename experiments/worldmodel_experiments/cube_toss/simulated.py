"""Tosses to run on when there is no recording."""

import jax
import numpy as np
from scipy.spatial.transform import Rotation

import worldmodel as wm
from worldmodel.recordings import Track

from .model import edge_of, landing
from .tosses import Toss, cut

SECONDS = 0.9
POSITION_NOISE = 5e-4  # of the edge
ROTATION_NOISE = 1e-3  # radians


def simulated_tosses(key: jax.Array, world: wm.World, count: int) -> tuple[list[Toss], dict[str, float]]:
    """Tosses of the world's own cube, as a tracker would see them, and that cube's true values."""
    edge, body = edge_of(world), world.bodies[0]
    truth = {"friction": body.friction, "restitution": body.restitution, "size": edge, "inertia": 1 / 6}
    cubes = {name: np.array([value], np.float32) for name, value in truth.items()}
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    time = np.arange(round(SECONDS / world.dt)) * world.dt

    tosses = []
    for name in range(count):
        turn, heading = Rotation.random(None, rng).as_quat(scalar_first=True), rng.uniform(0, 2 * np.pi)
        velocity = rng.uniform(0.8, 1.3) * np.array([np.cos(heading), np.sin(heading), 0])
        start = np.concatenate([(0, 0, 0.87 * edge + 0.06), turn, velocity, rng.normal(0, 4, 3)])
        keys = jax.random.split(jax.random.fold_in(key, name), 1)
        args = world, len(time), cubes, start.astype(np.float32), np.float32(edge / 2)
        poses = wm.simulate(landing, keys, args)["pose"][0]

        positions = rng.normal(poses[:, :3], POSITION_NOISE * edge)
        wobble = Rotation.from_rotvec(rng.normal(0, ROTATION_NOISE, (len(time), 3)))
        rotations = wobble * Rotation.from_quat(poses[:, 3:], scalar_first=True)
        track = Track(time, np.hstack([positions, rotations.as_quat(scalar_first=True)]))
        tosses.append(cut(str(name), track, edge))
    return tosses, truth
