"""Recorded tosses: where each one starts, and what free flight says of the cube.

A toss starts at the last frame before a corner can reach the table. The frames up to there are free flight, in
which the centre of mass follows a parabola. If it lies off the cube's middle, the middle wobbles about that
parabola as the cube spins, which shows where it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from worldmodel.recordings import Track, read_tracks

# Seconds before the start frame that are used. Earlier than the first, a hand may still hold the cube.
FLIGHT_WINDOW = 0.08
START_WINDOW = 0.03


@dataclass(frozen=True)
class Toss:
    """A track, cut at its start frame. Both parts include that frame."""

    name: str
    flight: Track
    landing: Track

    @property
    def landed(self) -> bool:
        """Whether the recording goes on past the start frame."""
        return len(self.landing.time) > 1

    @property
    def elapsed(self) -> np.ndarray:
        """Seconds from the start frame to each frame of the landing."""
        return self.landing.time - self.landing.time[0]


def read_tosses(path: Path, edge: float) -> list[Toss]:
    """The tosses in a file, which must be those of a cube of about this edge on the plane z = 0."""
    tosses = [cut(name, track, edge) for name, track in read_tracks(path).items()]
    ends = [toss.landing.pose[-1, 2] for toss in tosses if toss.landed]
    height = np.median(ends or [toss.flight.pose[-1, 2] for toss in tosses])
    if not 0.4 * edge < height < (0.6 if ends else 2) * edge:
        raise ValueError(
            f"the tosses in {path} end at z = {height:.4g} m, but a cube with an edge of {edge:g} m rests at "
            f"{edge / 2:g} m. Set bodies.cube.size, and give positions in metres with z up from the table."
        )
    for toss in tosses:
        rates = toss.flight.velocity, toss.flight.angular_velocity
        if len(toss.flight.time) < 2 and any(rate is None or np.isnan(rate).any() for rate in rates):
            raise ValueError(
                f"{path}: toss {toss.name!r} needs two rows before the cube is within reach of the table, "
                "or velocities in its first row"
            )
    return tosses


def cut(name: str, track: Track, edge: float) -> Toss:
    """A track that never comes within reach of the table starts at its last frame."""
    near = np.append(track.pose[:, 2] <= edge / 2 * np.sqrt(3), True)
    start = max(0, int(near.argmax()) - 1)
    columns = track.time, track.pose, track.velocity, track.angular_velocity
    flight = Track(*(None if column is None else column[: start + 1] for column in columns))  # type: ignore[arg-type]
    return Toss(name, flight, Track(track.time[start:], track.pose[start:]))


def fit_flights(tosses: Sequence[Toss], gravity: float, edge: float) -> tuple[float, np.ndarray]:
    """Gravity as the recording has it, and the centre of mass, by Bayesian linear regression.

    The priors are 3 % about the given gravity, and a tenth of the edge about the middle.
    """
    blocks = []
    for toss in tosses:
        time, positions, rotations = _last(toss.flight, FLIGHT_WINDOW, least=4)
        if len(time) < 4:
            continue
        fall = np.outer(-(time**2) / 2, (0, 0, 1))
        # position = line + gravity × fall − rotation × centre. Each toss has a line of its own, which is removed.
        terms = np.dstack([fall, -rotations.as_matrix(), positions - gravity * fall]).reshape(len(time), -1)
        slope, offset = np.polyfit(time, terms, 1)
        blocks.append((terms - np.outer(time, slope) - offset).reshape(-1, 5))
    if not blocks:
        return gravity, np.zeros(3)

    # Each toss has noise of its own size, so one that was knocked in flight counts for little.
    precision = np.diag(np.array([0.03 * gravity, *[0.1 * edge] * 3]) ** -2)
    found = np.zeros(4)
    for _ in range(5):
        noise = np.array([np.sum((block @ np.append(found, -1)) ** 2) / (len(block) - 6) for block in blocks])
        weights = 1 / np.maximum(noise, np.median(noise) + 1e-14)
        moments = np.einsum("t,tij->ij", weights, [block.T @ block for block in blocks])
        found = np.linalg.solve(moments[:4, :4] + precision, moments[:4, 4])
    return gravity + found[0], found[1:]


def start_state(flight: Track, gravity: float, center: np.ndarray) -> np.ndarray:
    """Pose, velocity and angular velocity at the start frame, from free flight through the last few poses.

    Recorded velocities are a last resort, as they tend to be differences that lag.
    """
    if len(flight.time) == 1:
        return np.concatenate([flight.pose, flight.velocity, flight.angular_velocity], axis=1)[0]  # type: ignore[arg-type]
    time, positions, rotations = _last(flight, START_WINDOW, least=2)
    path = positions + rotations.apply(center) + np.outer(gravity * time**2 / 2, (0, 0, 1))
    velocity, position = np.polyfit(time, path, 1)
    spin, turn = np.polyfit(time, (rotations * rotations[-1].inv()).as_rotvec(), 1)
    rotation = Rotation.from_rotvec(turn) * rotations[-1]
    arm = rotation.apply(center)
    return np.concatenate(
        [position - arm, rotation.as_quat(scalar_first=True), velocity - np.cross(spin, arm), spin]
    )


def _last(flight: Track, seconds: float, least: int) -> tuple[np.ndarray, np.ndarray, Rotation]:
    time = flight.time - flight.time[-1]
    count = max(least, int(np.sum(time >= -seconds)))
    poses = flight.pose[-count:]
    return time[-count:], poses[:, :3], Rotation.from_quat(poses[:, 3:], scalar_first=True)
