"""A program is compiled again whenever what it computes has changed, and only then."""

import gc
import signal
import subprocess
import sys
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import worldmodel as wm
from worldmodel._runtime import jax_internals, programs
from worldmodel.batching import map_ragged, pairwise, vmap
from worldmodel.inference import smc

KEYS = jax.random.split(jax.random.key(0), 4)
X = np.arange(4, dtype=np.float32)
SMC = wm.SMC(256, kernels=[smc.RandomWalk()])


@dataclass(unsafe_hash=True)
class Settings:
    value: float = 1.0


@pytest.fixture
def compilations(monkeypatch):
    """Has an entry for each program that is lowered, even if the disk then holds it."""
    found, original = [], jax_internals.copy_constants
    monkeypatch.setattr(jax_internals, "copy_constants", lambda low: (found.append(None), original(low)))
    return found


def holders():
    """For each place that can hold a number, how to read it and how to change it in place."""
    numbers, names, array, thing = [1.0], {"a": 1.0}, np.ones(5000, np.float32), SimpleNamespace(a=1.0)
    return {
        "list": (lambda: numbers[0], lambda value: numbers.__setitem__(0, value)),
        "dict": (lambda: names["a"], lambda value: names.update(a=value)),
        "array": (lambda: jnp.asarray(array)[2500], lambda value: array.__setitem__(2500, value)),
        "attribute": (lambda: thing.a, lambda value: setattr(thing, "a", value)),
    }


@pytest.mark.parametrize("holder", holders())
def test_simulate_sees_a_change_in_place(holder, compilations):
    read, write = holders()[holder]

    def episode():
        wm.rollout(lambda total, t: numpyro.deterministic("total", total + read()), 0.0, 2)

    for value in (1, 3, 1):
        write(float(value))
        compilations.clear()
        assert wm.simulate(episode, KEYS)["total"][0].tolist() == [value, 2 * value]
    assert not compilations


def test_every_map_sees_a_changed_field_of_an_argument():
    def episode(item, settings, mask=None):
        numpyro.deterministic("y", item * settings.value)

    settings = Settings()
    for settings.value in (1.0, 3.0):
        expected = X * settings.value
        found = [
            wm.simulate(episode, KEYS, (X, settings), in_axes=(0, None))["y"],
            wm.simulate_ragged(episode, KEYS[:2], [X[:3], X], (settings,))[1]["y"],
            vmap(lambda x, settings: x * settings.value)(X, settings),
            vmap(lambda x, settings: jax.lax.pmax(settings.value, "i") * x, axis_name="i")(X, settings),
            map_ragged(lambda x, settings: x * settings.value, [X], args=(settings,))[0],
            pairwise(lambda x, y: x * y * settings.value, X, X)[1],
        ]
        np.testing.assert_array_equal(found, [expected] * len(found))


def test_a_program_keeps_no_view_of_an_array():
    def lookup(table):
        return vmap(lambda index: jnp.asarray(table)[index])(np.arange(4)).tolist()

    table = np.arange(5000, dtype=np.float32)
    lookup(table)
    table[:] = 0
    assert lookup(np.arange(5000, dtype=np.float32)) == [0, 1, 2, 3]


def test_equal_traces_keep_their_own_names_and_host_functions():
    for name, shift in (("a", 1), ("b", 2)):
        host = wm.host_function(lambda x, shift=shift: x + shift, jax.ShapeDtypeStruct((), np.float32))
        assert list(wm.simulate(numpyro.sample, KEYS, (name, dist.Normal()))) == [name, "diverged"]
        assert vmap(lambda x, name: {name: (x, name)})(X, name)[name][1] == name
        np.testing.assert_array_equal(vmap(host)(X), X + shift)


def test_a_world_that_an_episode_makes_is_compiled_once(compilations):
    def episode():
        world = wm.World([wm.Body.sphere("ball", 0.1)], floor=False)
        return world.step(world.scene(wm.pose.make()[None]))

    for _ in range(2):
        found = wm.simulate(episode, KEYS)["scene"]["ball"]["velocity"]
        np.testing.assert_allclose(found[:, 2], -9.81 * 0.04, rtol=1e-5)
    assert len(compilations) == 1


def level(settings):
    """Given y = 4 twice, x is 4 - value with a deviation of 0.07. Each step reports x + value."""
    x = numpyro.sample("x", dist.Normal(0, 5))

    def step(carry, t):
        numpyro.sample("y", dist.Normal(numpyro.deterministic("mean", x + settings.value), 0.1))
        return carry

    wm.rollout(step, 0.0, 3)


@pytest.mark.parametrize("method", [SMC, wm.SVI(300, learning_rate=0.1)], ids=["SMC", "SVI"])
def test_infer_and_forecast_see_a_change_and_compile_nothing_for_new_data(method, compilations):
    settings = Settings()
    for settings.value, y in ((1.0, 4.0), (3.0, 4.0), (3.0, 5.0)):
        compilations.clear()
        posterior = wm.infer(level, {"y": [y, y]}, method, key=KEYS[0], args=(settings,))
        assert posterior.draws["x"].mean() == pytest.approx(y - settings.value, abs=0.03)
        futures = wm.forecast(level, posterior, 1, key=KEYS[1], args=(settings,))
        assert futures.records["mean"].mean() == pytest.approx(y, abs=0.03)
    assert not compilations


def test_a_filter_sees_a_change_between_frames():
    settings = Settings()
    running = SMC.start(level, key=KEYS[0], args=(settings,))
    running.update({"y": 4.0})
    settings.value = 3.0
    running.update({"y": 4.0})
    assert running.posterior().draws["x"].mean() == pytest.approx(1, abs=0.03)


def test_calibrate_and_methods_see_a_change_that_only_the_density_shows():
    power = [1.0]

    def episode():
        x = numpyro.sample("x", dist.Normal())
        with numpyro.handlers.scale(scale=power[0]):
            numpyro.sample("y", dist.Normal(x, 1))

    for power[0] in (1.0, 15.0):
        found = wm.calibrate(episode, "y", SMC, trials=3, key=KEYS[0])
        assert found.widths["x"].mean() == pytest.approx(2 * 1.645 / np.sqrt(1 + power[0]), rel=0.15)


def test_smc_sees_a_change_in_a_proposal():
    def episode():
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal()), 1))

    low = [-10.0]
    method = wm.SMC(64, moves=0, retries=0, proposal=lambda _: numpyro.sample("x", dist.Uniform(low[0], 3)))
    problem = wm.inference.Problem.of(episode, {"y": 0.0})
    keys = [method._runner(problem, 0).key for low[0] in (-10.0, 2.0, -10.0)]
    assert keys[0] == keys[2] != keys[1]


def test_a_problem_that_outlives_a_change_does_not_spoil_the_cache():
    noise = [0.0]

    def episode():
        x = numpyro.sample("x", dist.Normal())
        numpyro.sample("y", dist.Normal(x + (noise[0] and jax.random.normal(numpyro.prng_key())), 1))

    old, noise[0] = wm.inference.Problem.of(episode, {"y": 0.0}), 1.0
    with pytest.raises(ValueError, match="depends on randomness"):
        old.log_likelihood({"x": 0.0})
    noise[0] = 0.0
    found = wm.inference.Problem.of(episode, {"y": 0.0}).log_likelihood({"x": 0.0})
    assert found == pytest.approx(-np.log(2 * np.pi) / 2)


def test_nothing_keeps_an_episode_or_its_arguments_alive():
    def episode(settings):
        level(settings)

    settings = Settings()
    wm.simulate(episode, KEYS, (settings,))
    posterior = wm.infer(episode, {"y": [4.0, 4.0]}, SMC, key=KEYS[0], args=(settings,))
    wm.forecast(episode, posterior, 1, key=KEYS[1], args=(settings,))
    wm.infer(episode, {"y": [4.0, 4.0]}, wm.SVI(300, learning_rate=0.1), key=KEYS[0], args=(settings,))
    references = weakref.ref(episode), weakref.ref(settings)
    episode = settings = None
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_program_goes_with_its_host_function(monkeypatch):
    monkeypatch.setattr(programs, "_entries", {})
    host = wm.host_function(np.sin, jax.ShapeDtypeStruct((), np.float32))
    vmap(host)(X)
    gc.collect()
    assert programs._entries
    del host
    gc.collect(), gc.collect()  # the first frees the trace, whose fingerprint holds the function
    assert not programs._entries


def test_the_least_recently_used_entry_is_dropped(monkeypatch):
    monkeypatch.setattr(programs, "_entries", {})
    monkeypatch.setattr(programs, "MOST_OPERATIONS", 2 * programs.LEAST_OPERATIONS)
    monkeypatch.setattr(programs, "ALWAYS_KEPT", 0)
    for name in ("used", "unused", "used", "new"):
        programs.cached((name,), object)
    assert [programs.is_cached((name,)) for name in ("used", "unused", "new")] == [True, False, True]


def test_ctrl_c_does_not_wait_for_the_compiler_and_loses_no_output(tmp_path):
    program = """
import atexit, os, signal, sys, threading
log = open(sys.argv[1], "w")
atexit.register(log.write, "the last handler")
from worldmodel._runtime.threads import interruptibly
signal.signal(signal.SIGINT, signal.default_int_handler)
interruptibly(lambda: (os.kill(os.getpid(), signal.SIGINT), threading.Event().wait()))
"""
    done = subprocess.run([sys.executable, "-c", program, tmp_path / "log"], capture_output=True, timeout=120)
    assert (done.returncode, (tmp_path / "log").read_text()) == (-signal.SIGINT, "the last handler")


def test_importing_changes_no_setting_of_jax_or_logging():
    program = """
import logging, jax
def settings():
    return dict(jax.config.values), logging.root.level, list(logging.root.handlers), logging.root.manager.disable
before = settings()
from worldmodel import *
import worldmodel.impulse
after = settings()
assert before[0].items() <= after[0].items() and before[1:] == after[1:], (before, after)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.timeout(120)
def test_batched_linear_algebra_does_not_deadlock_the_cores():
    distances = abs(np.subtract.outer(*[np.linspace(0, 1, 40)] * 2))

    def gaussian_process():
        covariance = jnp.exp(-distances / numpyro.sample("length", dist.Uniform(0.1, 1))) + 0.1 * jnp.eye(40)
        numpyro.sample("y", dist.MultivariateNormal(jnp.zeros(40), covariance))

    with jax.default_device(jax.devices()[0]):
        records = wm.simulate(gaussian_process, jax.random.split(jax.random.key(0), 4096))
    assert records["y"].var() == pytest.approx(1.1, rel=0.05)
