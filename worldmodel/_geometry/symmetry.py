"""The rotations that leave a shape unchanged, and distances and means of rotations up to them.

Each primitive declares its own symmetry. A mesh is taken to have none.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.spatial.transform import Rotation

from worldmodel_renderers.shapes._base import IDENTITY, Primitive, Shape

CUBE_ROTATIONS = Rotation.create_group("O")
MEDOID_CANDIDATES = 32


class Symmetry(NamedTuple):
    """A group of rotations in a body's own frame.

    Attributes:
        turns: The quaternions of its finite part.
        spins: About how many axes the body can also be spun freely: 0, 1 for z alone, or 3.
    """

    turns: tuple[tuple[float, ...], ...] = (IDENTITY,)
    spins: int = 0

    @classmethod
    def of(cls, shape: Shape) -> Self:
        return cls(tuple(shape._turns()), shape._spins) if isinstance(shape, Primitive) else cls()

    def rotation_vectors(self, quaternions: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """The smallest rotations from `reference` to any symmetric copy of `quaternions`, in its frame."""
        quaternions, reference = np.broadcast_arrays(quaternions, reference)
        turns = _rotations(reference).inv() * _rotations(quaternions)
        if self.spins == 3:
            turns = Rotation.identity(len(turns))
        elif self.spins:
            x, y, z = turns.apply((0, 0, 1)).T
            if len(self.turns) > 1:  # its two ends are alike
                x, y, z = np.where(z < 0, -1, 1) * (x, y, z)
            upside_down = z < -1 + 1e-12  # then any axis across z will do
            turns = _rotations(np.stack([1 + z, upside_down - y, x, 0 * z], axis=1))
        else:
            group = _rotations(np.array(self.turns))
            turns = turns * group[np.abs(turns.inv().as_quat() @ group.as_quat().T).argmax(axis=1)]
        return turns.as_rotvec().reshape(*quaternions.shape[:-1], 3)

    def mean(self, quaternions: np.ndarray) -> np.ndarray:
        """The mean of (n, 4) rotations, each replaced by its symmetric copy nearest to that mean."""
        if self == Symmetry():
            return _rotations(quaternions).mean().as_quat(canonical=True, scalar_first=True)
        candidates = quaternions[:: max(1, len(quaternions) // MEDOID_CANDIDATES)]
        distances = np.linalg.norm(self.rotation_vectors(candidates, candidates[:, None]), axis=-1)
        center = candidates[distances.sum(axis=1).argmin()]
        for _ in range(3):
            turn = Rotation.from_rotvec(self.rotation_vectors(quaternions, center)).mean()
            center = (_rotations(center)[0] * turn).as_quat(canonical=True, scalar_first=True)
        return center


def _rotations(quaternions: np.ndarray) -> Rotation:
    return Rotation.from_quat(np.array(quaternions, float).reshape(-1, 4), scalar_first=True)
