"""First guesses, by the voting of pairs of points (Drost, Ulrich, Navab and Ilic, 2010).

Two points with normals have a distance and three angles, which no motion changes. So a pair in the image can be
looked up among the pairs on the mesh. Each match says which point of the mesh the first one is, and how far the
mesh is turned about that point's normal, and those two make a pose.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from .geometry import Cloud, compiled, dot, matrices, unit

ANGLES = 12  # bins in half a turn
TURNS = 32  # bins in a whole one, and a power of two
MATCHES = 200  # are kept of each kind of pair. Common kinds say little, and would take most of the time.
MAX_VOTERS = 5000


class PairTable(NamedTuple):
    """A mesh's pairs by kind. Those of kind k are `entries[starts[k]:starts[k + 1]]`, as point * TURNS + turn."""

    starts: np.ndarray
    entries: np.ndarray
    step: float
    reach: float


def pair_table(mesh: Cloud, step: float, reach: float) -> PairTable:
    count = len(mesh.points)
    kinds, turns = np.empty((2, count, count), np.int32)
    for first, frame in enumerate(_frames(mesh.normals)):
        _describe(mesh.points, mesh.normals, first, frame, step, reach, kinds[first], turns[first])
    entries = (np.arange(count, dtype=np.int32)[:, None] * TURNS + turns)[kinds >= 0]
    kinds = kinds[kinds >= 0]
    sizes = np.bincount(kinds, minlength=(int(reach / step) + 1) * ANGLES**3)
    kept = np.random.default_rng(0).random(len(kinds)) * sizes[kinds] < MATCHES
    starts = np.append(0, np.bincount(kinds[kept], minlength=len(sizes)).cumsum())
    return PairTable(starts, entries[kept][np.argsort(kinds[kept], kind="stable")], step, reach)


def vote(mesh: Cloud, table: PairTable, resting: np.ndarray, seen: Cloud, planes: np.ndarray) -> np.ndarray:
    """For points of `seen`, the pose with the most votes, and the one with the most that rests on a plane."""
    own, frames = _frames(mesh.normals), _frames(seen.normals)
    # For each way of resting and each point of the mesh: its height, and which way is up from it.
    heights = resting @ mesh.points.T
    heights = (heights - heights.min(axis=1, keepdims=True)).ravel()
    tilts, bearings = (angles.ravel() for angles in _angles(np.einsum("pij,rj->rpi", own, resting)))
    owners = np.tile(np.arange(len(own)), len(resting))

    kinds, turns = np.empty((2, len(frames)), np.int32)
    winners = []
    for voter in range(0, len(frames), max(3, len(frames) // MAX_VOTERS + 1)):
        _describe(seen.points, seen.normals, voter, frames[voter], table.step, table.reach, kinds, turns)
        votes = _tally(kinds, turns, table.starts, table.entries, len(own))
        winners.append((voter, votes.argmax()))
        for plane in planes:
            (level,) = np.nonzero(abs(heights - plane[:3] @ seen.points[voter] - plane[3]) < table.step)
            tilt, bearing = _angles(frames[voter] @ plane[:3])
            if len(level := level[abs(tilts[level] - tilt) < 0.35]):
                turn = np.rint((bearing - bearings[level]) / (2 * np.pi) * TURNS).astype(int) % TURNS
                cells = owners[level] * TURNS + turn
                winners.append((voter, cells[votes[cells].argmax()]))

    voters, cells = np.unique(winners, axis=0).T
    points, turn = np.divmod(cells, TURNS)
    spins = Rotation.from_rotvec(np.outer(2 * np.pi * turn / TURNS, (0, 0, 1))).as_matrix()
    rotations = frames[voters].mT @ spins @ own[points]
    return matrices(rotations, seen.points[voters] - dot(rotations, mesh.points[points, None]))


def _frames(normals: np.ndarray) -> np.ndarray:
    """Rotations that take each normal to z."""
    across = unit(np.cross(normals, np.eye(3)[abs(normals).argmin(axis=1)]))
    return np.stack([across, np.cross(normals, across), normals], axis=1)


def _angles(direction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From z, and about it."""
    return np.arccos(direction[..., 2].clip(-1, 1)), np.arctan2(direction[..., 1], direction[..., 0])


@compiled
def _describe(
    points: np.ndarray,
    normals: np.ndarray,
    first: int,
    frame: np.ndarray,
    step: float,
    reach: float,
    kinds: np.ndarray,
    turns: np.ndarray,
) -> None:
    """Fill in the kind of the pair that each point makes with `first`, or -1, and its turn about `first`."""

    def along(axis: int, x: float, y: float, z: float) -> float:
        return frame[axis, 0] * x + frame[axis, 1] * y + frame[axis, 2] * z

    def angle(cosine: float) -> int:
        return int(math.acos(0.99999 * max(-1.0, min(cosine, 1.0))) * (ANGLES / math.pi))

    for i in range(len(points)):
        x, y, z = (
            points[i, 0] - points[first, 0],
            points[i, 1] - points[first, 1],
            points[i, 2] - points[first, 2],
        )
        kinds[i] = -1
        if step**2 < x * x + y * y + z * z < reach**2:
            distance = math.sqrt(x * x + y * y + z * z)
            a, b, c = normals[i, 0], normals[i, 1], normals[i, 2]
            kind = int(distance / step) * ANGLES + angle(along(2, x, y, z) / distance)
            kind = kind * ANGLES + angle((a * x + b * y + c * z) / distance)
            kinds[i] = kind * ANGLES + angle(along(2, a, b, c))
            turn = math.atan2(along(1, x, y, z), along(0, x, y, z)) / (2 * math.pi) + 1
            turns[i] = int(turn * TURNS) % TURNS


@compiled
def _tally(
    kinds: np.ndarray, turns: np.ndarray, starts: np.ndarray, entries: np.ndarray, points: int
) -> np.ndarray:
    votes = np.zeros(points * TURNS, np.int32)
    for i in range(len(kinds)):
        if kinds[i] >= 0:
            for entry in entries[starts[kinds[i]] : starts[kinds[i] + 1]]:
                votes[np.uint32((entry & -TURNS) + ((turns[i] - entry) & (TURNS - 1)))] += 1
    return votes
