"""Reads an MJCF or URDF file into a MuJoCo model, with a floor and the bodies that stand beside it."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any
from xml.sax.saxutils import quoteattr, unescape

import mujoco
import numpy as np

from worldmodel_renderers.shapes import Box, Capsule, Cylinder, Sphere
from worldmodel_renderers.shapes._base import tessellate

from ..._geometry.bodies import Body, Collider, Hull
from ..._geometry.meshes.parts import Part
from ..._runtime import checks
from ..._runtime.files import decode, read_text
from ..._runtime.provenance import note_read
from .links import Geom, ground_geoms, link_bodies
from .urdf import read_urdf

MAX_BYTES = 10**9
ALL_BITS = 2**31 - 1
COLLIDES_WITH_ALL = {"contype": ALL_BITS, "conaffinity": ALL_BITS}

# The custom field in which brax's models give their start.
START = "init_qpos"

# By their sizes in mjModel. The last is new in MuJoCo 4.
HIDDEN_STATES = {
    "nhistory": "a delay or a history",
    "npluginstate": "a plugin",
    "nplastic": "a plastic spring",
}

# In metres: how far shapes may overlap at the start, and the gap between bodies that are lined up beside the model.
OVERLAP = 1e-4
GAP = 0.1


class ModelFile:
    """A model as MuJoCo means it, ready for a scene's values.

    Attributes:
        own: The file's model, before anything was added. It has the same numbers for its links, joints and actuators.
        model: What is simulated. It lacks the shapes that are only drawn.
        links: The world's bodies, by MuJoCo's number.
    """

    def __init__(self, path: Path, *, floor: bool, bodies: Sequence[Body], free_root: bool) -> None:
        if not path.is_file():
            raise FileNotFoundError(f"there is no model file {path}")
        self.path = path
        note_read([path])
        try:
            self._spec, self._looks = _read(path, free_root)
            self.own = self._spec.compile()
            self.links = link_bodies(self.own, self._looks)
            _check_supported(self.own, self.links, bodies)
            _keep_compiled_values(self._spec, self.own)
            if add_floor := floor and not ground_geoms(self.own).any() and not self._hangs_below_the_floor():
                # Its low priority leaves friction and softness to whatever touches it.
                plane = {"type": Geom.mjGEOM_PLANE, "size": [0, 0, 1], "priority": -ALL_BITS}
                self._spec.worldbody.add_geom(builtin_defaults(), **plane, **COLLIDES_WITH_ALL)
            _add_bodies(self._spec, self.own, bodies)
            self.model = self.spec_for_physics().compile()
        except ValueError as error:
            cause = " ".join(str(error).removeprefix(str(path)).removeprefix("Error:").split())
            raise ValueError(f"{path} cannot be loaded: {cause}") from None
        self.links |= dict(enumerate(bodies, self.own.nbody))
        if add_floor:
            self._clear_the_floor()

    def spec_for_physics(self) -> mujoco.MjSpec:
        """Shapes that are only drawn make up most of a robot's model, and slow it down. Only rays can hit them."""
        spec = self._spec.copy()
        if mujoco.mjtSensor.mjSENS_RANGEFINDER not in self.own.sensor_type:
            spec.discard_visual()
        return spec

    def spec_with_looks(self) -> mujoco.MjSpec:
        """The whole model, which finds its assets from any folder."""
        spec, folder = self._spec.copy(), Path(self._spec.modelfiledir)
        spec.meshdir, spec.texturedir = str(folder / spec.meshdir), str(folder / spec.texturedir)
        for link, parts in self._looks.items():
            for part in parts:
                mesh = spec.add_mesh(
                    name=f"look {len(spec.meshes)}", inertia=mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL
                )
                mesh.uservert, mesh.userface = part.vertices.ravel(), part.faces.ravel()
                geom = spec.body(link).add_geom(
                    type=Geom.mjGEOM_MESH, meshname=mesh.name, contype=0, conaffinity=0
                )
                geom.density, geom.rgba[:3] = 0, geom.rgba[:3] if part.tint is None else part.tint
        return spec

    def _hangs_below_the_floor(self) -> bool:
        """Whether a moving shape is held wholly below z = 0, as the legs of a robot with a fixed root are."""
        model = self.own
        below = _at_start(model).geom_xpos[:, 2] + model.geom_rbound < 0
        links = model.geom_bodyid[below & (model.geom_contype | model.geom_conaffinity != 0)]
        if names := [self.links[link].name for link in self._held(links.tolist())]:
            checks.warn(
                f"{self.path}: no floor is added, since {names[0]!r} would be held below it. Give free_root=True for a "
                "URDF robot that walks, or floor=False."
            )
        return bool(names)

    def _clear_the_floor(self) -> None:
        """Links that are in the floor all the way from the base, like a cart on a rail at z = 0, pass through it."""
        model, passing = self.own, {0}
        inside = self._held(sorted({max(pair) for pair in _overlaps(self.model, only_ground=True)}))
        for link in inside:
            if model.body_weldid[model.body_parentid[link]] in passing:
                passing.add(link)
                body = self._spec.bodies[link]
                body.name = self.links[link].name
                self._spec.add_exclude(bodyname1="world", bodyname2=body.name)
        if len(passing) > 1:
            self.model = self.spec_for_physics().compile()
        if names := [self.links[link].name for link in inside if link not in passing]:
            checks.warn(
                f"{self.path}: at the file's start, {names[0]!r} is partly in the floor. Give a joint_position that is "
                "clear of it, or floor=False."
            )

    def _held(self, links: list[int]) -> list[int]:
        """Those of the file's links that move, but that no free joint carries."""
        model = self.own
        free = model.jnt_bodyid[model.jnt_type == mujoco.mjtJoint.mjJNT_FREE]
        held = [link for link in links if link < model.nbody and model.body_rootid[link] not in free]
        return [link for link in held if not self.links[link].fixed]


@cache
def _empty_spec() -> mujoco.MjSpec:
    return mujoco.MjSpec()


def builtin_defaults() -> mujoco.MjsDefault:
    """For whatever is added to a model, which would otherwise inherit the file's <default>."""
    return _empty_spec().default


def has_floor(model: mujoco.MjModel) -> bool:
    """Whether some ground is the plane z = 0."""
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    level = np.isclose(data.geom_xpos[:, 2], 0) & np.isclose(data.geom_xmat[:, 8], 1, rtol=0, atol=1e-12)
    return bool((ground_geoms(model) & (model.geom_type == Geom.mjGEOM_PLANE) & level).any())


def start_position(model: mujoco.MjModel) -> np.ndarray:
    position = model.qpos0.copy()
    if mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_NUMERIC, START) >= 0:
        given = model.numeric(START).data[: model.nq]
        position[: len(given)] = given
    return position


def geom_shape(spec: mujoco.MjSpec, collider: Collider) -> dict[str, Any]:
    """The attributes of a geom with this shape."""
    match collider:
        case Box(size):
            return {"type": Geom.mjGEOM_BOX, "size": np.divide(size, 2)}
        case Sphere(radius):
            return {"type": Geom.mjGEOM_SPHERE, "size": [radius, 0, 0]}
        case Capsule(radius, length):
            return {"type": Geom.mjGEOM_CAPSULE, "size": [radius, length / 2, 0]}
        case Cylinder(radius, length):
            return {"type": Geom.mjGEOM_CYLINDER, "size": [radius, length / 2, 0]}
        case Hull(vertices):
            name = f"worldmodel hull {len(spec.meshes)}"
            spec.add_mesh(builtin_defaults(), name=name, uservert=vertices.ravel())
            return {"type": Geom.mjGEOM_MESH, "meshname": name}


def _read(path: Path, free_root: bool) -> tuple[mujoco.MjSpec, dict[str, list[Part]]]:
    """The file's spec, and any meshes that are drawn but are not in it, by link."""
    # MuJoCo accepts what a strict parser does not: dashes in a comment, and space before the declaration.
    text = re.sub(
        r"(?s)<!--.*?-->|<\?.*?\?>", lambda found: "\n" * found[0].count("\n"), read_text(path, MAX_BYTES)
    )
    root = re.search(r"<([\w:]+)", text)
    if root is None or root[1] not in ("mujoco", "robot"):
        found = f"it starts with <{root[1]}>" if root else "it has no XML"
        raise ValueError(f"{found}, not MJCF's <mujoco> or URDF's <robot>")
    if root[1] == "robot":
        spec, looks = read_urdf(text, path, free_root=free_root)
        _prepare_start(spec, free_root)
        return spec, looks
    if free_root:
        raise ValueError("free_root is for URDF files. In MJCF, give the body a <freejoint/>.")
    spec = _mjcf_spec(text, path.resolve())
    note_read(_named_files(path.resolve()))
    if spec.compiler.fusestatic:
        spec.fuse_static()
    return spec, {}


def _mjcf_spec(text: str, path: Path) -> mujoco.MjSpec:
    """MuJoCo picks its parser by a file's suffix, and reads only UTF-8. Any other file is given to it as text."""
    if path.suffix == ".xml" and text.isascii() and b"\0" not in path.read_bytes():
        return mujoco.MjSpec.from_file(str(path))

    def whole_path(include: re.Match[str]) -> str:
        return include[1] + quoteattr(str(path.parent / unescape(include[3])))

    spec = mujoco.MjSpec.from_string(re.sub(r"""(<include\s+file\s*=\s*)(["'])(.*?)\2""", whole_path, text))
    spec.modelfiledir = f"{path.parent}/"
    return spec


def _named_files(path: Path) -> Iterator[Path]:
    """Wherever MuJoCo may look for an MJCF's includes and assets, since it does not say which files it read."""
    models, names, folders = [path], set[str](), {""}
    for model in models:
        text = re.sub(r"(?s)<!--.*?-->", "", decode(model.read_bytes()))
        for key, _, value in re.findall(
            r"""\b(file[a-z]*|(?:mesh|texture|asset)dir)\s*=\s*(["'])(.*?)\2""", text
        ):
            (names if key.startswith("file") else folders).add(unescape(value))
        found = {
            (each.parent / folder / name).resolve() for each in models for folder in folders for name in names
        }
        models += sorted(file for file in found - {*models} if file.suffix == ".xml" and file.is_file())
    yield from sorted(found)


def _prepare_start(spec: mujoco.MjSpec, free_root: bool) -> None:
    """Start a URDF within its limits, and stop the links that overlap there by design from colliding.

    A URDF does not say which links may touch. MoveIt's rule is the same: leave out pairs that are adjacent, or that
    collide at the start. MuJoCo leaves out adjacent links already, unless the parent is fixed to the world.
    """
    model = spec.compile()
    start = model.qpos0.copy()
    limited = model.jnt_qposadr[model.jnt_limited.astype(bool)]
    start[limited] = start[limited].clip(*model.jnt_range[model.jnt_limited.astype(bool)].T)
    for mimic in np.flatnonzero(model.eq_type == mujoco.mjtEq.mjEQ_JOINT):
        follower, leader = model.jnt_qposadr[[model.eq_obj1id[mimic], model.eq_obj2id[mimic]]]
        start[follower] = model.eq_data[mimic, 0] + model.eq_data[mimic, 1] * start[leader]
    numeric = spec.add_numeric(name=START, size=len(start) or 1, data=start)
    model = spec.compile()

    solid = np.unique(model.geom_bodyid[model.geom_contype != 0])
    pairs = {pair for pair in _overlaps(model) if len(set(model.body_rootid[list(pair)])) == 1 or 0 in pair}
    for link in solid[model.body_weldid[solid] > 0]:
        parent = model.body_weldid[link]
        if model.jnt_type[model.body_jntadr[parent]] == mujoco.mjtJoint.mjJNT_FREE:
            continue
        # Links without shapes, such as the cross of a universal joint, do not keep their neighbours apart.
        while (parent := model.body_weldid[model.body_parentid[parent]]) and parent not in model.body_weldid[
            solid
        ]:
            pass
        pairs |= {(min(link, other), max(link, other)) for other in solid[model.body_weldid[solid] == parent]}
    for first, second in sorted(pairs):
        spec.add_exclude(bodyname1=model.body(first).name, bodyname2=model.body(second).name)

    if free_root:  # it starts on the floor, if its own origin would put it lower
        floor = spec.worldbody.add_geom(type=Geom.mjGEOM_PLANE, size=[0, 0, 1])
        lift = max(_overlaps(spec.compile(), only_ground=True).values(), default=0.0)
        spec.delete(floor)
        spec.worldbody.first_body().pos[2] += lift
        numeric.data[2] += lift


def _at_start(model: mujoco.MjModel) -> mujoco.MjData:
    data = mujoco.MjData(model)
    data.qpos = start_position(model)
    mujoco.mj_kinematics(model, data)
    return data


def _overlaps(model: mujoco.MjModel, only_ground: bool = False) -> dict[tuple[int, int], float]:
    """How deep each pair of links overlaps at the start."""
    data, depths = _at_start(model), dict[tuple[int, int], float]()
    mujoco.mj_collision(model, data)
    is_ground = ground_geoms(model)
    for geoms, distance in zip(data.contact.geom, data.contact.dist, strict=True):
        if distance < -OVERLAP and geoms.min() >= 0 and (is_ground[geoms].any() or not only_ground):
            first, second = sorted(model.geom_bodyid[geoms].tolist())
            depths[first, second] = max(depths.get((first, second), 0), -distance)
    return depths


def _check_supported(model: mujoco.MjModel, links: dict[int, Body], bodies: Sequence[Body]) -> None:
    if not model.nv and all(body.fixed for body in bodies):
        raise ValueError(
            "it has no joint, so there is nothing to simulate. free_root=True frees a URDF's root."
        )
    for size, cause in HIDDEN_STATES.items():
        if getattr(model, size, 0):
            raise ValueError(f"it has {cause}, whose state a scene cannot hold")
    taken = {model.body(link).name for link in range(1, model.nbody)} | {body.name for body in links.values()}
    for body in bodies:
        if body.name in taken:
            raise ValueError(
                f"it has a link named {body.name!r} already, so the added body needs another name"
            )
        if body.actuated:
            raise ValueError(
                f"the added body {body.name!r} is actuated, but the action drives only the actuators"
            )


def _keep_compiled_values(spec: mujoco.MjSpec, model: mujoco.MjModel) -> None:
    """Fix what MuJoCo's compiler worked out, so that neither added bodies nor a scene's masses change it."""
    from_geoms = [body.compiler.inertiafromgeom == 1 and bool(body.geoms) for body in spec.bodies]
    for body, overridden in list(zip(spec.bodies, from_geoms, strict=True))[1:]:
        body.compiler.inertiafromgeom = mujoco.mjtInertiaFromGeom.mjINERTIAFROMGEOM_AUTO
        if overridden and body.explicitinertial:
            body.explicitinertial, body.ipos[0], body.fullinertia[0] = False, np.nan, np.nan
    is_scaled, spec.compiler.settotalmass, spec.compiler.fusestatic = (
        spec.compiler.settotalmass > 0,
        -1,
        False,
    )
    for body, mass in zip(spec.bodies[1:], model.body_mass[1:], strict=True):
        if not body.explicitinertial:
            spec.adopt_inertial(body)
        if is_scaled and body.mass:
            ratio = mass / body.mass
            body.mass, body.inertia, body.fullinertia = mass, ratio * body.inertia, ratio * body.fullinertia
        body.simple = False  # a simple body's centre of mass cannot be moved
    for actuator, bias in zip(spec.actuators, model.actuator_biasprm, strict=True):
        actuator.biasprm = bias  # a damping ratio has become a damping
    spec.option.enableflags &= ~int(
        mujoco.mjtEnableBit.mjENBL_SLEEP
    )  # it keeps a state that a scene does not


def _add_bodies(spec: mujoco.MjSpec, model: mujoco.MjModel, bodies: Sequence[Body]) -> None:
    """Line the bodies up beside the model. A fixed one is a mocap body, so that a scene can place it."""
    if not bodies:
        return
    # Explicit pairs give a body its own friction on the model's ground, and reach geoms that collide in no other way.
    paired = {name for pair in spec.pairs for name in (pair.geomname1, pair.geomname2)}
    partners: list[mujoco.MjsGeom] = []
    for geom in spec.geoms:
        has_bits = geom.contype or geom.conaffinity
        is_ground = geom.type in (Geom.mjGEOM_PLANE, Geom.mjGEOM_HFIELD)
        if (is_ground and has_bits) or (geom.name in paired and not has_bits):
            geom.name = geom.name or f"worldmodel ground {len(partners)}"
            partners.append(geom)

    edge = (_at_start(model).geom_xpos[:, 0] + model.geom_rbound)[~ground_geoms(model)].max(initial=0)
    for body in bodies:
        vertices = tessellate(body.shape).vertices
        position = np.array([edge + GAP, 0, 0]) - vertices.min(axis=0) * (1, 0, 1)
        edge = position[0] + vertices[:, 0].max()
        link = spec.worldbody.add_body(name=body.name, pos=position, mocap=body.fixed, simple=False)
        link.mass, link.ipos, link.iquat = body._default_mass, body.center_of_mass, body.principal_axes
        link.inertia, link.explicitinertial = link.mass * np.array(body._solid.moments), True
        if not body.fixed:
            link.add_freejoint(align=False)
        rolling = max(body.rolling_friction, mujoco.mjMINMU)
        contact = {"condim": 6 if body.rolling_friction else 3}
        for index, collider in enumerate(body._colliders):
            shape = geom_shape(spec, collider) | COLLIDES_WITH_ALL
            geom = link.add_geom(builtin_defaults(), name=f"{body.name} part {index}", **shape, **contact)
            geom.friction = body.friction, rolling, rolling
            if body.color is not None:
                geom.rgba[:3] = body.color
            for partner in [] if body.fixed else partners:
                pair = spec.add_pair(
                    builtin_defaults(), geomname1=partner.name, geomname2=geom.name, **contact
                )
                pair.solref, pair.solimp = partner.solref, partner.solimp
                pair.friction = body.friction, body.friction, rolling, rolling, rolling
