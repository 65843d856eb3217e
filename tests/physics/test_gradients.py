"""Derivatives of where a cube and a ball are after 0.8 s, against closed forms and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import worldmodel as wm

G = 9.81


@pytest.fixture(scope="module")
def world():
    return wm.World([wm.Body.box("cube", (0.2, 0.2, 0.2), actuated=True), wm.Body.sphere("ball", 0.1)])


@pytest.fixture(scope="module")
def ending(world):
    def ending(inputs, pick):
        values = dict(inputs)
        action = values.pop("action")
        scene = jax.lax.fori_loop(0, 20, lambda _, scene: world.step(scene, action), world.scene(**values))
        return jnp.vdot(scene.position, pick)

    return ending


@pytest.fixture(scope="module")
def gradient(ending):
    return jax.jit(jax.value_and_grad(ending))


def case(cube=(0, 0, 0.1), ball=(0, 5, 0.1), **values):
    defaults = {"velocity": np.zeros((2, 3)), "mass": [1, 1], "friction": [0.4, 0.4], "action": [0, 0, 0]}
    defaults |= {
        "poses": [[*cube, 1, 0, 0, 0], [*ball, 1, 0, 0, 0]],
        "restitution": [0, 0],
        "scale": [1, 1],
    }
    return {name: np.array(value, np.float32) for name, value in (defaults | values).items()}


def coordinate(body, axis):
    return np.eye(6, dtype=np.float32)[3 * body + axis].reshape(2, 3)


def test_sliding(gradient):
    speed, mu, push = 2.0, 0.4, 0.5
    _, slope = gradient(case(velocity=[[speed, 0, 0], [0, 0, 0]], action=[push, 0, 0]), coordinate(0, 0))
    braking = mu * G - push
    by_braking = -(speed**2) / (2 * braking**2)
    found = slope["velocity"][0, 0], slope["friction"][0], slope["action"][0], slope["mass"][0]
    np.testing.assert_allclose(found, [speed / braking, *np.multiply(by_braking, [G, -1, push])], rtol=0.05)


def test_bouncing(gradient):
    def exact(z, e, scale):
        fall = jnp.sqrt(2 * (z - 0.1 * scale) / G)
        return 0.1 * scale + e * G * fall * (0.8 - fall) - G * (0.8 - fall) ** 2 / 2

    _, slope = gradient(case(ball=(0, 5, 1.1), restitution=[0, 0.7]), coordinate(1, 2))
    found = slope["poses"][1, 2], slope["restitution"][1], slope["scale"][1]
    np.testing.assert_allclose(found, jax.grad(exact, (0, 1, 2))(1.1, 0.7, 1.0), rtol=0.05)


def test_a_collision_in_both_modes(ending, gradient):
    inputs = case((0, 0, 9), (-0.55, 0.04, 9.02), velocity=[[0, 0, 0], [2, 0.1, 0]], restitution=[0.5, 0.5])
    pick = coordinate(0, 0) + coordinate(1, 1)
    _, slope = gradient(inputs, pick)
    forward = jax.jit(lambda change: jax.jvp(lambda x: ending(x, pick), (inputs,), (change,))[1])
    places = [("poses", (1, 0)), ("poses", (1, 1)), ("velocity", (1, 0)), ("mass", 0), ("restitution", 1)]
    for name, index in [*places, ("scale", 1), ("action", 0)]:
        change = jax.tree.map(np.zeros_like, inputs)
        change[name][index] = 1
        ends = [gradient(inputs | {name: inputs[name] + h * change[name]}, pick)[0] for h in (-0.01, 0.01)]
        assert float(slope[name][index]) == pytest.approx(float(ends[1] - ends[0]) / 0.02, rel=0.05), name
        assert float(forward(change)) == pytest.approx(float(slope[name][index]), rel=1e-3), name


@pytest.mark.parametrize("height", [0.1, 3.0])
def test_at_rest_and_falling_from_rest(gradient, height):
    _, slope = gradient(case(ball=(0, 5, height)), coordinate(1, 0) + coordinate(0, 1))
    assert all(np.isfinite(x).all() for x in slope.values())
    np.testing.assert_allclose([slope["poses"][1, 0], slope["poses"][0, 1]], 1, rtol=1e-3)


def falling(height):
    world = wm.World([wm.Body.sphere("ball", 0.1)], floor=False)
    return world.step(world.scene(wm.pose.make(height * jnp.ones(3))[None])).position[0, 2] ** 2


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.grad])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.grad])
def test_second_derivatives_are_refused(outer, inner):
    with pytest.raises(NotImplementedError, match=r"no second derivative.*jax\.hessian"):
        jax.eval_shape(outer(inner(falling)), 1.0)


def test_a_derivative_can_be_differentiated_in_its_direction():
    def pulled_back(weight):
        return jax.vjp(falling, 2.0)[1](weight)[0]

    assert jax.jit(jax.grad(pulled_back))(1.0) == pytest.approx(2 * (2 - G * 0.04**2 / 2))
