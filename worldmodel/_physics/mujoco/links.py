"""The links of a MuJoCo model as bodies, so that they are drawn and recorded like any other, and what they carry."""

import math
from collections.abc import Mapping, Sequence

import mujoco
import numpy as np
import trimesh

from worldmodel_renderers.shapes._base import MassProperties, Mesh

from ..._geometry.bodies import Body
from ..._geometry.bodies.decomposition import ConvexParts
from ..._geometry.camera import Camera
from ..._geometry.meshes.parts import Part, merged
from ..._geometry.scene import Labels

Geom = mujoco.mjtGeom

# By MuJoCo's convention, geoms in this group and above collide but are not drawn.
HIDDEN_GROUP = 3

# A body needs some mass and some shape, even where a link has only one of them. In kg, and in metres.
NO_MASS = 1e-9
NO_SIZE = 1e-6

# A MuJoCo camera looks along -z with y up. This half turn about x gives OpenCV's frame.
TO_OPENCV = np.array([0.0, 1.0, 0.0, 0.0])

# For the faces of a cube map, in the order +x, -x, +y, -y, +z, -z: the directions of an image's right and down.
CUBE_RIGHT = np.array([(0, 0, -1), (0, 0, 1), (1, 0, 0), (1, 0, 0), (1, 0, 0), (-1, 0, 0)])
CUBE_DOWN = np.array([(0, -1, 0), (0, -1, 0), (0, 0, 1), (0, 0, -1), (0, -1, 0), (0, -1, 0)])


def name_of(model: mujoco.MjModel, kind: str, index: int) -> str:
    """The name of a joint, a site or the like. One that has none is called by its number."""
    return getattr(model, kind)(index).name or f"{'link' if kind == 'body' else kind} {index}"


def ground_geoms(model: mujoco.MjModel) -> np.ndarray:
    """Which geoms are planes or height fields."""
    return np.isin(model.geom_type, [int(Geom.mjGEOM_PLANE), int(Geom.mjGEOM_HFIELD)])


def link_bodies(model: mujoco.MjModel, looks: Mapping[str, Sequence[Part]]) -> dict[int, Body]:
    """Bodies by MuJoCo's number: the links that have a shape, the world among them, and then those that only move.

    `looks` holds more meshes to draw, by the name of their link.
    """
    shaped, shapeless, is_ground = {}, {}, ground_geoms(model)
    for link in range(model.nbody):
        geoms = np.flatnonzero((model.geom_bodyid == link) & ~is_ground)
        shown = [
            geom for geom in geoms.tolist() if model.geom_group[geom] < HIDDEN_GROUP and _rgba(model, geom)[3]
        ]
        extra = looks.get(model.body(link).name, ())
        drawn = shown if shown or extra else geoms.tolist()
        parts = [*(_part(model, geom) for geom in drawn), *extra]
        if parts:
            closed = not extra and bool((model.geom_dataid[drawn] < 0).all())
            shaped[link] = _body(model, link, geoms, merged(parts), closed)
        elif model.body_jntnum[link] or model.body_mocapid[link] >= 0:
            speck = trimesh.creation.box([NO_SIZE] * 3)
            shapeless[link] = _body(model, link, geoms, Part(speck.vertices, speck.faces), True)
    return shaped | shapeless


def cameras(model: mujoco.MjModel, links: Mapping[int, Body]) -> dict[str, Camera]:
    """Those that are fixed to a link or to the world, and have a perspective."""
    found = {}
    for index in np.flatnonzero((model.cam_mode == 0) & (model.cam_projection == 0)).tolist():
        width, height = model.cam_resolution[index].tolist()
        if width * height <= 1:
            width, height = model.vis.global_.offwidth, model.vis.global_.offheight
        fx = fy = height / 2 / math.tan(math.radians(model.cam_fovy[index]) / 2)
        cx, cy = (width - 1) / 2, (height - 1) / 2
        if model.cam_sensorsize[index].all():
            pixels = np.tile((width, height) / model.cam_sensorsize[index], 2)
            fx, fy, left, up = (model.cam_intrinsic[index] * pixels).tolist()
            cx, cy = cx - left, cy - up
        turned = np.empty(4)
        mujoco.mju_mulQuat(turned, model.cam_quat[index], TO_OPENCV)
        link, pose = _mount(model, links, model.cam_bodyid[index], model.cam_pos[index], turned)
        mount = links[link].name if link else None
        found[name_of(model, "camera", index)] = Camera(width, height, fx, fy, cx, cy, pose, mount=mount)
    return found


def labels(model: mujoco.MjModel, links: Mapping[int, Body]) -> Labels:
    order, sites = {link: index for index, link in enumerate(links) if link}, []
    for index in range(model.nsite):
        link, pose = _mount(
            model, links, model.site_bodyid[index], model.site_pos[index], model.site_quat[index]
        )
        sites.append((name_of(model, "site", index), order.get(link), pose))
    starts, ends = model.sensor_adr.tolist(), (model.sensor_adr + model.sensor_dim).tolist()
    sensors = (
        (name_of(model, "sensor", index), starts[index], ends[index]) for index in range(model.nsensor)
    )
    return Labels(tuple(sites), tuple(sensors))


def _mount(
    model: mujoco.MjModel, links: Mapping[int, Body], link: int, position: np.ndarray, quaternion: np.ndarray
) -> tuple[int, tuple[float, ...]]:
    """The nearest link that is a body or is the world, and a pose in its frame. No joint lies between the two links."""
    position, quaternion = position.copy(), quaternion.copy()
    while link and link not in links:
        inner = position.copy(), quaternion.copy()
        mujoco.mju_mulPose(position, quaternion, model.body_pos[link], model.body_quat[link], *inner)
        link = model.body_parentid[link]
    return int(link), (*position.tolist(), *quaternion.tolist())


def _body(model: mujoco.MjModel, link: int, geoms: np.ndarray, whole: Part, closed: bool) -> Body:
    colors, uv = (
        None if values is None else values.astype(np.float32) for values in (whole.colors, whole.uv)
    )
    if colors is None and uv is None:  # plain white, which is not to be taken for no colour
        colors = np.ones(whole.vertices.shape, np.float32)
    mesh = Mesh(
        whole.vertices.astype(np.float32), whole.faces.astype(np.int32), closed, colors, uv, whole.texture
    )
    mass = max(float(model.body_mass[link]), NO_MASS)
    solid = MassProperties(
        abs(float(np.linalg.det(whole.vertices[whole.faces]).sum())) / 6,
        tuple(np.maximum(model.body_inertia[link] / mass, NO_MASS).tolist()),
        tuple(model.body_ipos[link].tolist()),
        tuple(model.body_iquat[link].tolist()),
    )
    colliding = geoms[(model.geom_contype | model.geom_conaffinity)[geoms] != 0]
    paired = np.isin(model.pair_geom1, geoms) | np.isin(model.pair_geom2, geoms)
    frictions = (
        model.geom_friction[colliding, 0],
        model.pair_friction[paired, 0],
        model.geom_friction[geoms, 0],
        [1],
    )
    friction = max(next(values for values in frictions if len(values)))
    fixed = not model.body_dofnum[model.body_weldid[link]]
    return Body(
        name_of(model, "body", link),
        mesh,
        solid,
        ConvexParts(mesh),
        True,
        mass=mass,
        friction=friction,
        fixed=fixed,
    )


def _part(model: mujoco.MjModel, geom: int) -> Part:
    """The geom's triangles in its link's frame, with its colour and texture."""
    size, uv = model.geom_size[geom], None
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
        case _:
            mesh = model.geom_dataid[geom]
            faces = slice(model.mesh_faceadr[mesh], model.mesh_faceadr[mesh] + model.mesh_facenum[mesh])
            vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
            surface = trimesh.Trimesh(vertices, model.mesh_face[faces], process=False)
            if model.mesh_texcoordadr[mesh] >= 0:
                uv = model.mesh_texcoord[model.mesh_texcoordadr[mesh] + model.mesh_facetexcoord[faces]]
    part = _textured(model, geom, Part(np.array(surface.vertices), np.array(surface.faces)), uv)
    turn = trimesh.transformations.quaternion_matrix(model.geom_quat[geom])[:3, :3]
    return part._replace(vertices=part.vertices @ turn.T + model.geom_pos[geom], tint=_rgba(model, geom)[:3])


def _textured(model: mujoco.MjModel, geom: int, part: Part, uv: np.ndarray | None) -> Part:
    """The part with its material's texture, if it has one. `uv` is (faces, 3, 2), with v down, as in MuJoCo."""
    material = model.geom_matid[geom]
    if material < 0 or (texture := model.mat_texid[material, mujoco.mjtTextureRole.mjTEXROLE_RGB]) < 0:
        return part
    shape = model.tex_height[texture], model.tex_width[texture], model.tex_nchannel[texture]
    image = model.tex_data[model.tex_adr[texture] :][: math.prod(shape)].reshape(shape)
    image = np.ascontiguousarray(image[..., :3] if shape[2] >= 3 else image[..., [0, 0, 0]])

    corners = part.vertices[part.faces]
    half = np.maximum(abs(part.vertices).max(axis=0), NO_SIZE)
    points = corners if model.mat_texuniform[material] else corners / half
    if model.tex_type[texture] != mujoco.mjtTexture.mjTEXTURE_2D:
        # Each triangle takes the face of the cube that its middle points at. The faces are stacked, or all alike.
        outwards = np.kron(np.eye(3), [[1], [-1]])
        face = (points.mean(axis=1) @ outwards.T).argmax(axis=1)
        right, down, depth = (
            np.einsum("fci,fi->fc", points, axes[face]) for axes in (CUBE_RIGHT, CUBE_DOWN, outwards)
        )
        margin = 0.5 / shape[1]
        uv = (np.stack([right, down], axis=-1) / np.maximum(depth, NO_SIZE)[..., None] + 1) / 2
        uv = uv.clip(margin, 1 - margin)
        if shape[0] > shape[1]:
            uv[..., 1] = (uv[..., 1] + face[:, None]) / 6
    elif uv is None:  # projected along z
        uv = points[..., :2] * model.mat_texrepeat[material] * (0.5, -0.5) - 0.5
    uv = uv.reshape(-1, 2) * (1, -1) + (0, 1)
    _, first, faces = np.unique(np.column_stack([part.faces.ravel(), uv]), True, True, axis=0)
    return Part(corners.reshape(-1, 3)[first], faces.reshape(-1, 3), None, uv[first], image)


def _rgba(model: mujoco.MjModel, geom: int) -> np.ndarray:
    """As in MuJoCo, a material's colour holds unless the geom changes its own from the default."""
    own, material = model.geom_rgba[geom], model.geom_matid[geom]
    return model.mat_rgba[material] if material >= 0 and tuple(own) == (0.5, 0.5, 0.5, 1) else own
