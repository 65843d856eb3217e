"""Random household-sized meshes, for the simulated scenes."""

import numpy as np
import trimesh
from scipy.spatial.transform import Rotation

HALF_TURNS = [np.diag([*signs, 1.0]).ravel().tolist() for signs in ((1, -1, -1), (-1, 1, -1), (-1, -1, 1))]
SQUARE_TURNS = Rotation.create_group("O")


def random_mesh(rng: np.random.Generator) -> tuple[trimesh.Trimesh, dict[str, list]]:
    """A mesh of 9 to 25 cm in two colours, and its symmetries as BOP lists them."""
    make = (_assembly, _assembly, _lump, _mug, _bottle, _carton)[rng.integers(6)]
    mesh = make(rng)
    mesh.apply_translation(-mesh.bounds.mean(axis=0))
    mesh.apply_scale(rng.uniform(0.09, 0.25) / (2 * np.linalg.norm(mesh.vertices, axis=1).max()))
    # Many things are greyish and some are patterned, so that colour alone does not tell them apart.
    paints = rng.uniform(0.3, 0.9, (2, 1)) * (1 - rng.uniform(0, 1, (2, 1)) * rng.uniform(0, 1, (2, 3)))
    waves = np.sin(mesh.vertices @ rng.normal(0, rng.choice([10, 100]), (3, 2))).sum(axis=1)
    colors = np.uint8(255 * paints[(waves > rng.uniform(0, 1.5)).astype(int)])
    mesh.visual = trimesh.visual.ColorVisuals(mesh, vertex_colors=colors)
    if make is _bottle:
        return mesh, {"symmetries_continuous": [{"axis": [0, 0, 1], "offset": [0, 0, 0]}]}
    return mesh, {"symmetries_discrete": HALF_TURNS} if make is _carton else {}


def _assembly(rng: np.random.Generator) -> trimesh.Trimesh:
    """Blocks, rods and knobs stuck on a trunk, as in a tool or a toy."""
    trunk = rng.uniform((0.6, 0.25, 0.2), (1.0, 0.6, 0.5))
    parts = [_part(rng, trunk)]
    for _ in range(rng.integers(2, 5)):
        part = _part(rng, rng.uniform((0.15, 0.15, 0.3), (0.35, 0.35, 0.7)))
        turn = Rotation.random(rng=rng) if rng.random() < 0.5 else SQUARE_TURNS[rng.integers(24)]
        part.vertices = turn.apply(np.array(part.vertices)) + rng.uniform(-0.45, 0.45, 3) * trunk
        parts.append(part)
    return sum(parts[1:], parts[0])


def _part(rng: np.random.Generator, size: np.ndarray) -> trimesh.Trimesh:
    block, rod = trimesh.creation.box().subdivide(), trimesh.creation.cylinder(0.5, 1, sections=20)
    parts = block.subdivide(), rod.subdivide(), trimesh.creation.icosphere(2, 0.55)
    return parts[rng.integers(3)].apply_scale(size)


def _lump(rng: np.random.Generator) -> trimesh.Trimesh:
    """A smooth thing with bumps, as a figurine is."""
    mesh, tips = trimesh.creation.icosphere(3), Rotation.random(7, rng=rng).apply((0, 0, 1))
    bumps = np.exp((mesh.vertices @ tips.T - 1) * rng.uniform(5, 20, 7))
    mesh.vertices *= (1 + bumps @ rng.uniform(0.2, 0.9, 7))[:, None] * rng.uniform(0.5, 1, 3)
    return mesh


def _mug(rng: np.random.Generator) -> trimesh.Trimesh:
    foot, lip = rng.uniform(0.3, 0.45), rng.uniform(0.4, 0.5)
    profile = [(0, 0), (foot, 0), (lip, 1), (lip - 0.06, 1), (foot - 0.06, 0.1), (0, 0.1)]
    handle = trimesh.creation.torus(0.26, 0.07, 20, 8)
    handle.vertices = Rotation.from_euler("x", np.pi / 2).apply(np.array(handle.vertices))
    handle.apply_translation(((foot + lip) / 2 + 0.24, 0, 0.55))
    return trimesh.creation.revolve(profile, sections=24).subdivide() + handle


def _bottle(rng: np.random.Generator) -> trimesh.Trimesh:
    radius, neck, shoulder = rng.uniform((0.15, 0.05, 0.45), (0.3, 0.12, 0.7))
    profile = [(0, 0), (radius, 0), (radius, shoulder), (neck, shoulder + 0.15), (neck, 1), (0, 1)]
    return trimesh.creation.revolve(profile, sections=32).subdivide()


def _carton(rng: np.random.Generator) -> trimesh.Trimesh:
    size = rng.uniform((0.4, 0.2, 0.7), (0.7, 0.4, 1))
    return trimesh.creation.box(size).subdivide().subdivide().subdivide()
