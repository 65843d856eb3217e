"""Infer the physics of hinged links from tracked tosses, then predict how other tosses land."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

import worldmodel as wm

from .tosses import CONTACT_PRIORS, Count, Data, Ensemble, Tossed, Values, load, study


@dataclass(frozen=True, kw_only=True)
class HingedData(Data):
    model: Path  # a URDF file, or an MJCF file whose first link has a free joint


def links(path: Path, impact: float) -> Tossed:
    rigid = wm.World.load(path, dt=0.01, free_root=path.suffix.lower() == ".urdf")
    names, count = rigid.joint_names[1:], len(rigid.scene().joint_position) - 7
    if not 0 < count == len(names) or any(body.fixed for body in rigid.bodies):
        raise ValueError(f"{path} must hold one free link, others that are hinged to it, and nothing else")
    rows = np.c_[np.tile(wm.pose.make(), (1024, 1)), np.random.default_rng(0).uniform(-4, 4, (1024, count))]
    poses = jax.jit(jax.vmap(lambda row: rigid.scene(joint_position=row).pose))(rows)
    corners = [body.shape.vertices for body in rigid.bodies]  # type: ignore[union-attr]
    far = [np.linalg.norm(wm.pose.apply(poses[:, [i]], x), axis=-1).max() for i, x in enumerate(corners)]
    length, reach = (float(f"{value:.3g}") for value in (np.ptp(corners[0], axis=0).max(), max(far)))

    world = wm.mechanisms.flexible(rigid, impact)
    damping = dict(zip(world.joint_names, np.asarray(world.scene().joint_damping), strict=True))
    own = wm.mechanisms.priors(rigid, ["mass", "center_of_mass", "inertia", "joint_damping"]) | CONTACT_PRIORS
    priors = own | {"floor": dist.Normal(0, 0.03 * length), "flex_damping": dist.LogNormal(0, 1)}

    def scene(world: wm.World, values: Values, **state: Any) -> wm.Scene:
        flex = {f"{name}.joint_damping": each * values["flex_damping"] for name, each in damping.items()}
        return wm.mechanisms.scene(world, flex | {name: values[name] for name in own}, **state)

    joints = dict(zip(names if count > 1 else ["hinge"], names, strict=True))
    return Tossed(world, priors, scene, lambda x: x["floor"], length, reach, 0.2, (0.03, 0.6, 0.15), joints)


def run(
    key: jax.Array,
    camera: wm.Camera,
    method: Any,
    data: HingedData,
    tosses: Count = 40,
    ensemble: Ensemble = 64,
    impact: float = 0.002,
) -> wm.Result:
    """As for `cube_toss`. `impact` is the contacts' time constant, in seconds."""
    tossed, (data_key, key) = links(data.model, impact), jax.random.split(key)
    keys = jax.random.split(data_key, 1000)
    truth = {name: np.median(jax.vmap(x.sample)(keys)[:9], axis=0) for name, x in tossed.priors.items()}
    train, test = load(data_key, tossed, truth, data, tosses)
    with wm.renderer(tossed.world, camera, channels=["rgb"]) as render:
        result = study(key, tossed, train, test, method, ensemble, render)
    return replace(result, truth={} if data.train else truth)
