"""Infer a cube's physics from tracked tosses, then predict how other tosses land."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

import worldmodel as wm

from .tosses import CONTACT_PRIORS, Count, Data, Ensemble, Tossed, Values, load, study


def cube(world: wm.World) -> Tossed:
    """`size` is the edge that contacts feel. `inertia` is over mass × size²: 0.17 if solid, and 0.28 if hollow."""
    if len(world.bodies) != 1 or len(edges := set(getattr(world.bodies[0].shape, "size", ()))) != 1:
        raise ValueError("cube_toss needs one body, a box with three equal edges")
    edge = edges.pop()
    priors = CONTACT_PRIORS | {
        "size": dist.LogNormal(np.log(0.97 * edge), 0.07),
        "inertia": dist.LogNormal(np.log(0.22), 0.35),
        **{f"center_of_mass_{axis}": dist.Normal(0, 0.05 * edge) for axis in "xyz"},
    }

    def scene(world: wm.World, values: Values, **state: Any) -> wm.Scene:
        contact, size = {name: values[name] for name in CONTACT_PRIORS}, values["size"]
        center = [[values[f"center_of_mass_{axis}"] for axis in "xyz"]]
        body = {"scale": size / edge, "mass": 1.0, "inertia": values["inertia"] * size**2}
        return world.scene(**state, **contact, **body, center_of_mass=center)

    return Tossed(world, priors, scene, lambda _: 0.0, edge, edge * 3**0.5 / 2, 0.6, (0.01, 0.1, 0.04), {})


def run(
    key: jax.Array,
    world: wm.World,
    render: wm.Renderer,
    method: Any,
    data: Data,
    tosses: Count = 40,
    ensemble: Ensemble = 64,
) -> wm.Result:
    """`tosses` is how many are simulated if there is no data, and `ensemble` how many landings make a prediction."""
    if "rgb" not in render.channels:
        raise ValueError("cube_toss shows colour frames, so `channels` must include rgb")
    tossed, body, (data_key, key) = cube(world), world.bodies[0], jax.random.split(key)
    own = body.friction, body.restitution, tossed.length, 1 / 6, *np.array(body.center_of_mass)
    truth = dict(zip(tossed.priors, np.array(own), strict=True))
    train, test = load(data_key, tossed, truth, data, tosses)
    # Rounded corners make a cube act smaller than it rests, so the floor is put where it rests at the right height.
    height = np.median([track.pose[-1, 2] for track in train])
    tossed = replace(tossed, floor=lambda values: height - values["size"] / 2)
    result = study(key, tossed, train, test, method, ensemble, render)
    return result if data.train else replace(result, truth=truth)
