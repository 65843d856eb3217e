"""Recurrent policies from flax and equinox: shared, one for each episode, and Bayesian."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from flax import nnx
from numpyro.contrib.module import random_eqx_module, random_flax_module, random_nnx_module

import worldmodel as wm
from worldmodel.batching import vmap

KEYS = jax.random.split(jax.random.key(0), 5)
STEPS, WIDTH = 4, 2
ZEROS = np.zeros(WIDTH, "f4")
PRIOR = dist.Normal(0, 0.5)


class LinenCell(nn.Module):
    @nn.compact
    def __call__(self, state, seen):
        return jnp.tanh(nn.Dense(WIDTH, use_bias=False)(jnp.concatenate([state, seen])))


class NnxCell(nnx.Module):
    def __init__(self, key):
        self.layer, self.squash = nnx.Linear(2 * WIDTH, WIDTH, use_bias=False, rngs=nnx.Rngs(key)), jnp.tanh

    def __call__(self, state, seen):
        return self.squash(self.layer(jnp.concatenate([state, seen])))


class EquinoxCell(eqx.Module):
    matrix: jax.Array
    dropout: eqx.nn.Dropout
    squash: Callable

    def __init__(self, key):
        self.matrix = jax.random.normal(key, (2 * WIDTH, WIDTH))
        self.dropout, self.squash = eqx.nn.Dropout(0.5, inference=True), jnp.tanh

    def __call__(self, state, seen):
        return self.squash(self.dropout(jnp.concatenate([state, seen])) @ self.matrix)


class Library(NamedTuple):
    make: Callable
    apply: Callable
    randomise: Callable


LIBRARIES = {
    "linen": Library(
        lambda key: LinenCell().init(key, ZEROS, ZEROS),
        LinenCell().apply,
        lambda _: random_flax_module("net", LinenCell(), PRIOR, state=ZEROS, seen=ZEROS),
    ),
    "nnx": Library(NnxCell, NnxCell.__call__, lambda net: random_nnx_module("net", net, PRIOR)),
    "equinox": Library(EquinoxCell, EquinoxCell.__call__, lambda net: random_eqx_module("net", net, PRIOR)),
}
each_library = pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)


def act(policy):
    def step(state, t):
        seen = numpyro.sample("seen", dist.Normal(ZEROS, 1).to_event(1))
        return numpyro.deterministic("state", policy(state, seen))

    wm.rollout(step, ZEROS, STEPS)


def episode(net, apply):
    act(lambda state, seen: apply(net, state, seen))


def assert_follows(records, matrices):
    state = np.zeros((len(KEYS), WIDTH))
    matrices = np.broadcast_to(matrices, (len(KEYS), 2 * WIDTH, WIDTH))
    for t in range(STEPS):
        state = np.tanh(np.einsum("ni,nij->nj", np.hstack([state, records["seen"][:, t]]), matrices))
        np.testing.assert_allclose(records["state"][:, t], state, atol=1e-5)


def matrix_of(net):
    (matrix,) = filter(eqx.is_array, jax.tree.leaves(net))
    return matrix


@each_library
def test_shared_weights(library):
    for key in KEYS[:2]:
        net = library.make(key)
        assert_follows(wm.simulate(episode, KEYS, args=(net, library.apply)), matrix_of(net))


@each_library
def test_one_set_of_weights_for_each_episode(library):
    nets = vmap(library.make)(KEYS)
    np.testing.assert_allclose(matrix_of(nets)[1], matrix_of(library.make(KEYS[1])), rtol=1e-5)
    records = wm.simulate(episode, KEYS, args=(nets, library.apply), in_axes=(0, None), chunk=2)
    assert_follows(records, matrix_of(nets))


@each_library
def test_a_bayesian_network_draws_its_weights_for_each_episode(library):
    records = wm.simulate(lambda net: act(library.randomise(net)), KEYS, args=(library.make(KEYS[0]),))
    (weights,) = (value for name, value in records.items() if name.startswith("net/"))
    assert len(np.unique(weights)) == weights.size
    assert_follows(records, weights)


def test_a_module_that_is_changed_in_place_is_mapped_with_its_new_weights():
    net, seen = NnxCell(KEYS[0]), np.ones((5, WIDTH), "f4")
    mapped = vmap(net, (None, 0))
    assert mapped(ZEROS, seen).all()
    net.layer.kernel[...] = jnp.zeros((2 * WIDTH, WIDTH))
    assert not mapped(ZEROS, seen).any()


def test_an_nnx_module_keeps_its_own_state_in_the_carry():
    class Tally(nnx.Module):
        def __init__(self):
            self.total = nnx.Variable(jnp.zeros(()))

    def counting(tally):
        def step(tally, t):
            tally.total[...] += numpyro.sample("seen", dist.Normal())
            numpyro.deterministic("total", tally.total[...])
            return tally

        wm.rollout(step, tally, STEPS)

    records = wm.simulate(counting, KEYS, args=(Tally(),))
    np.testing.assert_allclose(records["total"], records["seen"].cumsum(axis=1), atol=1e-6)


def test_weights_for_too_few_episodes_are_named():
    nets = vmap(EquinoxCell)(KEYS)
    with pytest.raises(ValueError, match=r"keys has 3 samples but args\[0\].matrix has 5"):
        wm.simulate(episode, KEYS[:3], args=(nets, EquinoxCell.__call__), in_axes=(0, None))
