"""Read an MJCF or URDF file into a MuJoCo model that mjx can run."""

import warnings
from pathlib import Path
from xml.etree import ElementTree

import mujoco
import numpy as np

from ..._geometry.bodies.hulls import MAX_CORNERS, Hull, exact_hull

Geom = mujoco.mjtGeom

# mjx keeps at most 20 corners of a face.
PRISM_SIDES = 20

# By MuJoCo's convention, geoms in this group and above collide but are not drawn.
HIDDEN_GROUP = 3
ALL_BITS = 2**31 - 1


def prism(radius: float, length: float) -> Hull:
    """A cylinder approximated by a polyhedron."""
    angles = np.linspace(0, 2 * np.pi, PRISM_SIDES, endpoint=False)
    corners = [(radius * np.cos(a), radius * np.sin(a), z * length / 2) for a in angles for z in (-1, 1)]
    return exact_hull(np.array(corners))


def read_model(path: Path, *, floor: bool) -> mujoco.MjModel:
    if not path.is_file():
        raise FileNotFoundError(f"there is no model file {path}")
    try:
        root = ElementTree.parse(path).getroot()
        if root.tag not in ("mujoco", "robot"):
            raise ValueError(f"it starts with <{root.tag}>, not MJCF's <mujoco> or URDF's <robot>")
        spec = _urdf_spec(root, path) if root.tag == "robot" else _mjcf_spec(root, path)
        for mesh in spec.meshes:
            mesh.maxhullvert = MAX_CORNERS
        model = spec.compile()
        _collide_cylinders_as_prisms(spec, model)
        if floor and not floor_geoms(model).any():
            # MuJoCo takes the higher friction, so with none of its own this floor leaves it to each link.
            bits = {"contype": ALL_BITS, "conaffinity": ALL_BITS}
            spec.worldbody.add_geom(
                type=Geom.mjGEOM_PLANE, size=[0, 0, 1], friction=[0, 0, 0], condim=1, **bits
            )
        return spec.compile()
    except (ElementTree.ParseError, ValueError) as error:
        raise ValueError(f"{path} cannot be loaded: {error}") from None


def floor_geoms(model: mujoco.MjModel) -> np.ndarray:
    """Which geoms are the plane z = 0."""
    level = np.isclose(model.geom_pos[:, 2], 0) & np.isclose(model.geom_quat[:, 1:3], 0).all(axis=1)
    return (model.geom_type == Geom.mjGEOM_PLANE) & (model.geom_bodyid == 0) & level


def _mjcf_spec(root: ElementTree.Element, path: Path) -> mujoco.MjSpec:
    if path.suffix == ".xml":
        return mujoco.MjSpec.from_file(str(path))
    # MuJoCo picks its parser by the suffix.
    spec = mujoco.MjSpec.from_string(ElementTree.tostring(root, encoding="unicode"))
    spec.modelfiledir = f"{path.resolve().parent}/"
    return spec


def _urdf_spec(robot: ElementTree.Element, path: Path) -> mujoco.MjSpec:
    """MuJoCo's reading of a URDF, but with every link kept, its visual shapes, and a motor on each joint."""
    for link in robot.findall("link"):
        for part in [*link.findall("visual"), *link.findall("collision")]:
            if (mesh := part.find("geometry/mesh")) is None:
                continue
            file = _find_mesh(mesh.get("filename", ""), path)
            mesh.set("filename", str(file))
            if part.tag == "visual" and not (file.is_file() and file.suffix.lower() in (".stl", ".obj")):
                remark = f"{file.name} is missing or is not STL or OBJ, so {link.get('name')!r} is drawn without it"
                warnings.warn(f"{path}: {remark}", stacklevel=6)
                link.remove(part)
    compiler = _child(_child(robot, "mujoco"), "compiler")
    compiler.attrib.update(discardvisual="false", fusestatic="false", strippath="false")

    spec = mujoco.MjSpec.from_string(ElementTree.tostring(robot, encoding="unicode"))
    for body in spec.bodies:
        if any(not geom.contype for geom in body.geoms):
            for geom in body.geoms:
                geom.group = HIDDEN_GROUP if geom.contype else 0
    for joint in spec.joints:
        if joint.type in (mujoco.mjtJoint.mjJNT_HINGE, mujoco.mjtJoint.mjJNT_SLIDE):
            spec.add_actuator(name=joint.name, target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
    return spec


def _child(parent: ElementTree.Element, tag: str) -> ElementTree.Element:
    found = parent.find(tag)
    return ElementTree.SubElement(parent, tag) if found is None else found


def _find_mesh(name: str, urdf: Path) -> Path:
    """Resolve a path, or a ROS `package://name/path`, whose package is a folder above the file."""
    folder = urdf.resolve().parent
    if not name.startswith("package://"):
        return folder / name.removeprefix("file://")
    relative = name.removeprefix("package://")
    tries = [
        base / tail for base in (folder, *folder.parents) for tail in (relative.partition("/")[2], relative)
    ]
    return next((file for file in tries if file.is_file()), folder / relative)


def _collide_cylinders_as_prisms(spec: mujoco.MjSpec, model: mujoco.MjModel) -> None:
    """mjx has no contact between a cylinder and a box or mesh. The cylinder stays, for its mass and looks."""
    solid = (model.geom_contype | model.geom_conaffinity) != 0
    if not np.isin(model.geom_type[solid], [Geom.mjGEOM_BOX, Geom.mjGEOM_MESH]).any():
        return
    for geom in [geom for geom in spec.geoms if solid[geom.id] and geom.type == Geom.mjGEOM_CYLINDER]:
        compiled = model.geom(geom.id)
        corners = prism(compiled.size[0], 2 * compiled.size[1]).vertices
        mesh = spec.add_mesh(name=f"worldmodel-prism-{geom.id}", uservert=corners.ravel())
        same = ("contype", "conaffinity", "condim", "friction", "solref", "solimp", "margin", "priority")
        geom.parent.add_geom(
            type=Geom.mjGEOM_MESH,
            meshname=mesh.name,
            pos=compiled.pos,
            quat=compiled.quat,
            density=0,
            group=HIDDEN_GROUP,
            rgba=[0, 0, 0, 0],
            **{name: getattr(geom, name) for name in same},
        )
        geom.contype = geom.conaffinity = 0
