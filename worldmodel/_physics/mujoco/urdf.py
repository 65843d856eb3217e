"""Reads a URDF as its specification means it: https://wiki.ros.org/urdf/XML.

MuJoCo parses the links and joints. The meshes are read here, since it knows few formats and tells files apart by their
names alone, and so is whatever it would take in another sense.
"""

from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.parsers import expat

import mujoco
import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from ..._geometry.bodies.hulls import exact_hull
from ..._geometry.meshes import TURN_TO_Z_UP, read_parts
from ..._geometry.meshes.parts import Part
from ..._runtime import checks
from ..._runtime.provenance import note_read
from .links import HIDDEN_GROUP

# MuJoCo cannot move a link that has no mass. In kg, and in kg m².
LEAST_MASS = 1e-6
LEAST_INERTIA = 1e-12

MOMENTS = (("ixx", "ixy", "ixz"), ("ixy", "iyy", "iyz"), ("ixz", "iyz", "izz"))


def read_urdf(text: str, path: Path, *, free_root: bool) -> tuple[mujoco.MjSpec, dict[str, list[Part]]]:
    """The model, with every link kept and a motor on each joint, and the visual meshes of each link in its frame."""
    robot = _parse(text)
    settings = _child(robot, "mujoco")
    compiler, option = _child(settings, "compiler"), _child(settings, "option")
    meshes = _Meshes(path, compiler.attrib.pop("meshdir", ""))
    compiler.attrib |= {"discardvisual": "false", "fusestatic": "false"}
    compiler.attrib = {"boundmass": str(LEAST_MASS), "boundinertia": str(LEAST_INERTIA)} | compiler.attrib
    option.attrib.setdefault("cone", "elliptic")  # a pyramid slides 41 % too far along a diagonal

    looks, hulls = _take_meshes(robot, meshes)
    if mended := [link.get("name") for link in robot.findall("link") if _mend_inertia(link)]:
        checks.warn(
            f"{path}: no rigid body has the inertia given for {mended}, so the nearest possible one is used"
        )
    for joint in robot.findall("joint"):
        _mend_limit(joint)
    _drop_idle_mimics(robot, path)

    spec = mujoco.MjSpec.from_string(ElementTree.tostring(robot, encoding="unicode"))
    for mesh in spec.meshes:
        mesh.file, mesh.uservert = "", hulls[int(mesh.name)].ravel()
    for body in spec.bodies:
        if body.name in looks or any(not geom.contype for geom in body.geoms):
            for geom in body.geoms:
                geom.group = HIDDEN_GROUP if geom.contype else 0
    for joint in spec.joints:
        if joint.type in (mujoco.mjtJoint.mjJNT_HINGE, mujoco.mjtJoint.mjJNT_SLIDE):
            spec.add_actuator(name=joint.name, target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
    if free_root:
        _free(spec)
    return spec, looks


class _Meshes:
    """Finds and reads the files that a URDF names."""

    def __init__(self, urdf: Path, folder: str) -> None:
        self.urdf, self._folder = urdf, urdf.resolve().parent / folder
        self._parts: dict[Path, list[Part]] = {}

    def find(self, name: str) -> Path:
        """A path, or a ROS `package://name/path`, whose package is a folder above the file or beside one."""
        scheme, _, relative = name.replace("\\", "/").rpartition("://")
        folders = [self._folder, *self.urdf.resolve().parents]
        tails = [relative] if scheme in ("", "file") else [relative, relative.partition("/")[2]]
        tries = [*(folder / tail for folder in folders for tail in tails), self._folder / Path(relative).name]
        return next((file for file in tries if file.is_file()), tries[0])

    def read(self, mesh: Element) -> list[Part]:
        file = self.find(mesh.get("filename", ""))
        if file not in self._parts:
            self._parts[file] = read_parts(file)[0]
        # As in RViz, glTF's y is up, and a DAE file's own up axis is ignored.
        turn = TURN_TO_Z_UP["y" if file.suffix.lower() in (".glb", ".gltf") else "z"]
        matrix = np.diag(_numbers(mesh, "scale", (1, 1, 1))) @ turn
        winding = -1 if np.linalg.det(matrix) < 0 else 1
        return [
            part._replace(vertices=part.vertices @ matrix.T, faces=part.faces[:, ::winding])
            for part in self._parts[file]
        ]


def _parse(text: str) -> Element:
    """Without namespaces, since files for Gazebo and Drake use prefixes that they never declare."""
    builder, parser = ElementTree.TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    try:
        parser.Parse(text, True)
    except expat.ExpatError as error:
        raise ValueError(str(error)) from None
    robot = builder.close()
    if any(element.tag.startswith("xacro:") for element in robot.iter()):
        raise ValueError("it has xacro macros: expand them first, with the `xacro` command")
    if robot.find("link") is None:
        raise ValueError("it has no <link>")
    return robot


def _take_meshes(robot: Element, meshes: _Meshes) -> tuple[dict[str, list[Part]], list[np.ndarray]]:
    """Remove the visual meshes, and number the colliding ones. Returns the first, and the corners of the second."""
    materials = {each.get("name"): each for each in reversed(list(robot.iter("material"))) if len(each)}
    looks, hulls, faults = defaultdict(list), list[np.ndarray](), []
    for link in robot.findall("link"):
        for element in [*link.findall("visual"), *link.findall("collision")]:
            element.attrib.pop("name", None)  # MuJoCo wants these unique
            if (mesh := element.find("geometry/mesh")) is None:
                continue
            try:
                parts = meshes.read(mesh)
            except (OSError, ValueError) as error:
                if element.tag == "collision":
                    raise ValueError(
                        f"the collision mesh of {link.get('name')!r} cannot be read: {error}"
                    ) from None
                faults.append(str(error))
                parts = []
            if element.tag == "collision":
                mesh.attrib = {"filename": f"{len(hulls)}.stl"}
                hulls.append(exact_hull(np.concatenate([part.vertices for part in parts])).vertices)
                continue
            link.remove(element)
            if (material := element.find("material")) is not None and not len(material):
                material = materials.get(material.get("name"))
            for part in parts:
                looks[link.get("name", "")].append(
                    _placed(_painted(part, material, meshes), element.find("origin"))
                )
    robot.extend(
        material for material in materials.values() if material.get("name") and material not in robot
    )
    if faults:
        checks.warn(f"{meshes.urdf}: {len(faults)} visual meshes are not drawn. The first: {faults[0]}")
    return dict(looks), hulls


def _painted(part: Part, material: Element | None, meshes: _Meshes) -> Part:
    """As in RViz, the URDF's material applies to a mesh that has none of its own."""
    if material is None or any(own is not None for own in (part.colors, part.texture, part.tint)):
        return part
    texture = material.find("texture")
    if (
        part.uv is not None
        and texture is not None
        and (file := meshes.find(texture.get("filename", ""))).is_file()
    ):
        note_read([file])
        return part._replace(texture=np.asarray(Image.open(file).convert("RGB")))
    color = material.find("color")
    return part if color is None else part._replace(tint=_numbers(color, "rgba", (1, 1, 1, 1))[:3])


def _placed(part: Part, origin: Element | None) -> Part:
    if origin is None:
        return part
    turn = Rotation.from_euler("xyz", _numbers(origin, "rpy", (0, 0, 0)))
    return part._replace(vertices=turn.apply(part.vertices) + _numbers(origin, "xyz", (0, 0, 0)))


def _mend_inertia(link: Element) -> bool:
    """Give the link the nearest possible inertia, and say whether its own was off by more than rounding."""
    if (element := link.find("inertial/inertia")) is None:
        return False
    inertia = np.array([[_numbers(element, name, (0,))[0] for name in row] for row in MOMENTS])
    # An inertia is possible if the second moments of the mass, ∫ r rᵀ dm, have no negative eigenvalue.
    spread, axes = np.linalg.eigh(np.trace(inertia) / 2 * np.eye(3) - inertia)
    least = max(1e-6 * spread.max(), LEAST_INERTIA)
    if spread.min() >= least:
        return False
    moments = (axes * np.maximum(spread, least)) @ axes.T
    mended = np.trace(moments) * np.eye(3) - moments
    element.attrib = dict(zip(np.ravel(MOMENTS).tolist(), map(repr, mended.ravel().tolist()), strict=True))
    return bool(spread.min() < -1e-3 * spread.max())


def _mend_limit(joint: Element) -> None:
    if (limit := joint.find("limit")) is None:
        return
    if joint.get("type") == "continuous":  # it has no range, whatever is written
        limit.attrib = {name: value for name, value in limit.attrib.items() if name not in ("lower", "upper")}
    elif limit.attrib.keys() & {"lower", "upper"}:
        limit.attrib = {"lower": "0", "upper": "0"} | limit.attrib


def _drop_idle_mimics(robot: Element, path: Path) -> None:
    """MuJoCo couples the joints that it can, and prints a line and leaves a log file for each of the others."""
    joints = robot.findall("joint")
    moving = {
        joint.get("name") for joint in joints if joint.get("type") in ("revolute", "continuous", "prismatic")
    }
    alone = []
    for joint in joints:
        if (mimic := joint.find("mimic")) is not None and not {
            joint.get("name"),
            mimic.get("joint"),
        } <= moving:
            joint.remove(mimic)
            alone += [joint.get("name")] if joint.get("name") in moving else []
    if alone:
        checks.warn(
            f"{path}: {alone} mimic joints that are fixed or do not exist, so they move by themselves"
        )


def _free(spec: mujoco.MjSpec) -> None:
    """Give the root a free joint. If there is a link named "world", the root is the link that is fixed to it."""
    roots = spec.worldbody.bodies
    if len(roots) != 1 or any(joint.type != mujoco.mjtJoint.mjJNT_FREE for joint in roots[0].joints):
        raise ValueError("free_root needs one root link, but this robot is jointed to the link 'world'")
    if not roots[0].joints:
        roots[0].add_freejoint(name="root" if spec.joint("root") is None else "worldmodel root")


def _child(parent: Element, tag: str) -> Element:
    found = parent.find(tag)
    return ElementTree.SubElement(parent, tag) if found is None else found


def _numbers(element: Element, name: str, default: tuple[float, ...]) -> np.ndarray:
    try:
        values = np.array(element.get(name, "").split() or default, float)
    except ValueError:
        values = np.zeros(0)
    if values.shape != np.shape(default) or not np.isfinite(values).all():
        raise ValueError(
            f"{name} of <{element.tag}> must be {len(default)} numbers, not {element.get(name)!r}"
        )
    return values
