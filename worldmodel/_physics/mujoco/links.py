"""The links of a MuJoCo model as bodies, so that they are drawn and recorded like any other."""

from typing import Any

import mujoco
import numpy as np
import trimesh

from worldmodel_renderers.shapes._base import MassProperties, Mesh

from ..._geometry.bodies import Body
from .model_files import HIDDEN_GROUP, Geom

# A body needs some mass, even where a link only carries a shape.
NO_MASS = 1e-9


def link_bodies(model: mujoco.MjModel) -> dict[int, Body]:
    """A body for each link that has a shape, by MuJoCo's number. Shapes of the world itself make one too."""
    bodies = {}
    for link in range(model.nbody):
        geoms = np.flatnonzero(model.geom_bodyid == link).tolist()
        surfaces = {geom: found for geom in geoms if (found := _surface(model, geom)) is not None}
        if not surfaces:
            continue
        shown = [geom for geom in surfaces if model.geom_group[geom] < HIDDEN_GROUP and _rgba(model, geom)[3]]
        drawn = shown or list(surfaces)
        whole: Any = trimesh.util.concatenate([surfaces[geom] for geom in drawn])
        colors = np.concatenate(
            [np.tile(_rgba(model, geom)[:3], (len(surfaces[geom].vertices), 1)) for geom in drawn]
        )
        closed = bool((model.geom_type[drawn] != Geom.mjGEOM_MESH).all())
        mesh = Mesh(whole.vertices.astype(np.float32), whole.faces.astype(np.int32), closed, colors)

        mass = max(float(model.body_mass[link]), NO_MASS)
        moments = np.maximum(model.body_inertia[link] / mass, NO_MASS)
        solid = MassProperties(
            abs(whole.volume), tuple(moments), tuple(model.body_ipos[link]), tuple(model.body_iquat[link])
        )
        friction, fixed = model.geom_friction[geoms, 0].max(), bool(model.body_weldid[link] == 0)
        name = model.body(link).name or f"link {link}"
        bodies[link] = Body(name, mesh, solid, (), mass=mass, friction=friction, fixed=fixed)
    return bodies


def _surface(model: mujoco.MjModel, geom: int) -> trimesh.Trimesh | None:
    """The geom's triangles in its link's frame. Planes and height fields have none."""
    size = model.geom_size[geom]
    match Geom(model.geom_type[geom]):
        case Geom.mjGEOM_BOX:
            surface = trimesh.creation.box(2 * size)
        case Geom.mjGEOM_SPHERE:
            surface = trimesh.creation.icosphere(3, size[0])
        case Geom.mjGEOM_ELLIPSOID:
            surface = trimesh.creation.icosphere(3).apply_scale(size)
        case Geom.mjGEOM_CAPSULE:
            surface = trimesh.creation.capsule(2 * size[1], size[0], count=(12, 12))
        case Geom.mjGEOM_CYLINDER:
            surface = trimesh.creation.cylinder(size[0], 2 * size[1])
        case Geom.mjGEOM_MESH:
            mesh = model.geom_dataid[geom]
            vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
            faces = model.mesh_face[model.mesh_faceadr[mesh] :][: model.mesh_facenum[mesh]]
            surface = trimesh.Trimesh(vertices, faces, process=False)
        case _:
            return None
    placement = trimesh.transformations.quaternion_matrix(model.geom_quat[geom])
    placement[:3, 3] = model.geom_pos[geom]
    return surface.apply_transform(placement)


def _rgba(model: mujoco.MjModel, geom: int) -> np.ndarray:
    """As in MuJoCo, a material's colour holds unless the geom changes its own from the default."""
    own, material = model.geom_rgba[geom], model.geom_matid[geom]
    return model.mat_rgba[material] if material >= 0 and tuple(own) == (0.5, 0.5, 0.5, 1) else own
