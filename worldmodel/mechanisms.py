"""Priors over the physical values of a loaded model, and a version of it for hard impacts."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from xml.etree import ElementTree

import jax
import numpy as np
import numpyro.distributions as dist
from scipy.linalg import null_space

from . import pose
from ._geometry.scene import Scene
from ._runtime import checks
from ._world import World

__all__ = ["flexible", "priors", "scene"]

LINK_FIELDS = ("mass", "center_of_mass", "inertia")
# Where the file has none, a joint's value is guessed as this multiple of the inertia that the joint moves.
JOINT_GUESSES = {"joint_damping": 1.0, "joint_friction": 0.2, "armature": 0.02}
FIELDS = (*LINK_FIELDS, *JOINT_GUESSES, "gain")

# A flexible hinge's natural frequencies, times the contacts' time constant, and its damping ratio.
BENDING, SHEAR, DAMPING_RATIO = 0.4, 1.4, 0.3


def priors(world: World, fields: Sequence[str] = FIELDS[:-1]) -> dict[str, dist.Distribution]:
    """Wide priors, centred on the model's values, for each link that moves, hinge, slide and actuator.

    The keys are "NAME.FIELD". A link's inertia is given as "NAME.gyration": the standard deviation of its mass along
    each principal axis. Any three of those make a possible body, which three moments of inertia need not.
    """
    for field in set(fields) - set(FIELDS):
        raise ValueError(f"there is no prior for {field!r}. {checks.choices(field, FIELDS)}")
    joints, own = _joints(world), jax.device_get(world.scene())
    rates = np.eye(own.joint_velocity.size)
    motions = jax.device_get(jax.jit(jax.vmap(lambda row: world.scene(joint_velocity=row)))(rates))
    arms, spins = np.asarray(pose.rotate(own.quaternion, own.center_of_mass)), motions.angular_velocity
    speeds = motions.velocity + np.cross(spins, arms)
    moved = (speeds**2).sum(axis=2) * own.mass + (spins**2).sum(axis=2) * own.inertia.mean(axis=1)

    found: dict[tuple[str, str], dist.Distribution] = {}
    for link in np.flatnonzero(moved.any(axis=0)):
        name, center = world.names[link], own.center_of_mass[link]
        moments = own.inertia[link] / own.mass[link]
        variances = np.maximum(moments.sum() / 2 - moments, 1e-3 * moments.sum())
        size = np.linalg.norm(center) + np.sqrt(variances.sum())
        found[name, "mass"] = dist.LogNormal(np.log(own.mass[link]), 0.5)
        found[name, "center_of_mass"] = dist.Normal(center, size / 4)
        found[name, "gyration"] = dist.LogNormal(np.log(variances) / 2, 0.4)
    for index, joint in enumerate(joints):
        if len(inertia := moved[joint.velocities]) == 1:
            for field, guess in JOINT_GUESSES.items():
                value, total = getattr(own, field)[index], inertia.sum() + own.armature[index]
                median, spread = (value, 1.0) if value > 0 else (guess * total, 2.0)
                found[joint.name, field] = dist.LogNormal(np.log(median), spread)
    for name, gain in zip(world.actuator_names, own.gain, strict=True):
        if gain > 0:
            found[name, "gain"] = dist.LogNormal(np.log(gain), 0.5)
    wanted = ["gyration" if field == "inertia" else field for field in fields]
    return {f"{name}.{field}": prior for (name, field), prior in found.items() if field in wanted}


def scene(world: World, values: Mapping[str, Any], **keywords: Any) -> Scene:
    """`world.scene(**keywords)` with values named as by `priors`. A name with no dot sets that field for all."""
    fields: dict[str, Any] = {}
    for key, value in values.items():
        name, dot, field = key.rpartition(".")
        fields[field] = fields.get(field, {}) | {name: value} if dot else value
    for name, gyration in fields.pop("gyration", {}).items():
        if name not in world.names:
            raise ValueError(f"there is no link {name!r}. {checks.choices(name, world.names)}")
        mass = values.get(f"{name}.mass", world.bodies[world.names.index(name)].mass)
        fields.setdefault("inertia", {})[name] = mass * ((gyration**2).sum() - gyration**2)
    return world.scene(**fields, **keywords)


def flexible(world: World, impact: float = 0.002) -> World:
    """The model with hard contacts, and with hinges that give a little, as real ones do when a link is struck.

    Each hinge between two links gets five stiff, damped springs, which are joints named "HINGE flex 0" to 4. They
    bend it and shear it, at the point on its axis that is midway between the links.

    Args:
        impact: The contacts' time constant in seconds, which is two substeps. MuJoCo's default is 0.02.
    """
    _joints(world)
    impact, own = checks.positive("impact", impact), jax.device_get(world.scene())
    model = ElementTree.fromstring(world.to_mjcf())
    # Those two sections are sized for fewer joints.
    model[:] = [section for section in model if section.tag not in ("keyframe", "custom")]
    ElementTree.SubElement(model, "option", timestep=str(impact / 2))
    for contact in (*model.iter("geom"), *model.iter("pair")):
        contact.set("solref", f"{impact} 1")

    hinges = [(link, joint) for link in model.iterfind(".//body/body") for joint in link.findall("joint")]
    for number, (link, hinge) in enumerate(hinges):
        if hinge.get("type", "hinge") != "hinge":
            continue
        axis, point = _numbers(hinge, "axis", "0 0 1"), _numbers(hinge, "pos", "0 0 0")
        parent = pose.inverse(np.append(_numbers(link, "pos", "0 0 0"), _numbers(link, "quat", "1 0 0 0")))
        point += axis * (axis @ (np.asarray(parent[:3]) / 2 - point))
        index = world.names.index(link.get("name")) if link.get("name") in world.names else -1
        springs = [("hinge", each, own.inertia[index].mean(), BENDING) for each in null_space([axis]).T]
        springs += [("slide", each, own.mass[index] / 4, SHEAR) for each in np.eye(3)]
        for count, (kind, direction, inertia, frequency) in enumerate(springs):
            numbers = {"axis": direction, "pos": point, "stiffness": inertia * (frequency / impact) ** 2}
            numbers["damping"] = 2 * DAMPING_RATIO * inertia * frequency / impact
            numbers |= dict.fromkeys(("frictionloss", "armature", "ref", "springref"), 0)  # despite defaults
            texts = {key: " ".join(map(str, np.ravel(value))) for key, value in numbers.items()}
            name = f"{hinge.get('name', number)} flex {count}"
            ElementTree.SubElement(link, "joint", texts, name=name, type=kind, limited="false")
    with TemporaryDirectory() as folder:
        ElementTree.ElementTree(model).write(path := Path(folder, "flexible.xml"))
        return World.load(path, dt=world.dt, floor=world.floor, physics=world.physics)


def _joints(world: World) -> Sequence[Any]:
    if world._linkage is None:
        raise ValueError("this world has only free bodies: give one from World.load")
    return world._linkage.joints


def _numbers(element: ElementTree.Element, attribute: str, default: str) -> np.ndarray:
    return np.array(element.get(attribute, default).split(), float)
