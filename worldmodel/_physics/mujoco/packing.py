"""The two vectors that C MuJoCo and mjx both work on: what a step is given, and its results."""

from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np

# Fields of mjData, in the order in which mj_setState and mj_getState take them.
_GIVEN = {
    "time": mujoco.mjtState.mjSTATE_TIME,
    "qpos": mujoco.mjtState.mjSTATE_QPOS,
    "qvel": mujoco.mjtState.mjSTATE_QVEL,
    "act": mujoco.mjtState.mjSTATE_ACT,
    "qacc_warmstart": mujoco.mjtState.mjSTATE_WARMSTART,
    "ctrl": mujoco.mjtState.mjSTATE_CTRL,
    "mocap_pos": mujoco.mjtState.mjSTATE_MOCAP_POS,
    "mocap_quat": mujoco.mjtState.mjSTATE_MOCAP_QUAT,
}
_RESULTS = ("qpos", "qvel", "act", "qacc_warmstart")
GIVEN_STATE = sum(map(int, _GIVEN.values()))
RESULT_STATE = sum(int(_GIVEN[name]) for name in _RESULTS)

# A pose, an angular velocity, a velocity and a contact force.
BODY_RESULTS = 16


class Packing:
    """Where each value of a model lies in the vectors.

    Attributes:
        links: MuJoCo's number of each of the world's bodies.
        owners: Each geom's body, or the number of bodies for the ground. The last entry, for geom -1, is the ground.
        entries: For each field of mjModel that a sample sets, the indices of its entries in the flattened field.
        given: The sizes of the parts of the first vector: fields of mjData, and then `entries`.
        results: Likewise for the second: fields of mjData, a row for each body, and the sensors' readings.
    """

    def __init__(
        self, model: mujoco.MjModel, links: np.ndarray, owners: np.ndarray, entries: Mapping[str, np.ndarray]
    ) -> None:
        self.links, self.owners, self.entries = links, np.append(owners, len(links)), entries
        state = {name: mujoco.mj_stateSize(model, int(part)) for name, part in _GIVEN.items()}
        self.given = state | {field: len(indices) for field, indices in entries.items()}
        self.results = {name: state[name] for name in _RESULTS}
        self.results |= {"bodies": BODY_RESULTS * len(links), "sensordata": model.nsensordata}


def parts(vector: Any, sizes: Mapping[str, int]) -> dict[str, Any]:
    """A vector cut into parts of these sizes."""
    ends = np.cumsum(list(sizes.values())).tolist()
    return {name: vector[end - size : end] for (name, size), end in zip(sizes.items(), ends, strict=True)}
