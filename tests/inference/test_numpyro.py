"""NumPyro's primitives, handlers and supports: each method gives the exact posterior, or refuses by name.

Compiling takes most of the time, so each model holds many independent features, each with its own marginal.
"""

from contextlib import nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from numpyro.contrib.control_flow import cond, scan
from numpyro.distributions import Normal, constraints
from numpyro.infer.reparam import LocScaleReparam
from scipy import special, stats

import worldmodel as wm
from worldmodel.inference import _gradients

KEY = jax.random.key(0)
NAN = np.nan
METHODS = {"SMC": wm.SMC(), "NUTS": wm.NUTS(750, warmup=300, chains=2), "SVI": wm.SVI(1500)}


class Case(NamedTuple):
    """`exact` has the mean and deviation of a site, or of a function of the draws. `refused` is by method."""

    model: Any
    observed: dict
    exact: dict
    refused: dict | None = None
    is_normal: bool = True  # so that SVI can be exact


def normal_mean(*readings):
    """The posterior of a standard normal, given readings of it as (value, variance)."""
    precision = 1 + sum(1 / variance for _, variance in readings)
    return sum(value / variance for value, variance in readings) / precision, precision**-0.5


def moments(distribution):
    return distribution.mean(), distribution.std()


# Each feature reads its own standard normal `mu`, and amounts to one reading of (value, variance).


def with_obs_mask(mu):
    sample(
        "partly", Normal(mu, 1).expand([3]), obs=jnp.array([1.0, 9, 3]), obs_mask=np.array([1, 0, 1], bool)
    )


def with_sample_shape(mu):
    sample("pair", Normal(sample("two", Normal(mu, 1), sample_shape=(2,)), 1), obs=jnp.array([1.0, 3]))


def with_param(mu):
    offset = numpyro.param("offset", 1.0) + numpyro.primitives.mutable("state", 2.0)
    numpyro.factor("near", -((numpyro.deterministic("sum", mu + offset) - 5) ** 2) / 2)


def with_module(mu):
    double = numpyro.module("net", (lambda key, shape: (shape, 2.0), jnp.multiply), input_shape=())
    sample("doubled", Normal(double(mu), 1), obs=4.0)


def with_plates(mu):
    with numpyro.plate_stack("grid", (2, 3)):
        sample("cells", Normal(mu, 2), obs=jnp.arange(6.0).reshape(2, 3))


def with_subsample(mu):
    with numpyro.plate("data", 9, subsample_size=2):
        sample(
            "batch",
            Normal(mu, 3),
            obs=numpyro.subsample(jnp.array([-3.0, -2, -1, 0, 1, 4, 5, 6, 8]), event_dim=0),
        )


def with_cond(mu):
    def branch(shift):
        return lambda mu: sample("chosen", Normal(mu + shift, 1))

    sample("after cond", Normal(cond(mu < 100, branch(1.0), branch(-5.0), mu), 1), obs=3.0)


def with_scan(mu):
    def body(total, weight):
        return total + weight * sample("kick", Normal(weight, 1)), None

    total, _ = scan(body, mu, jnp.array([1.0, 0.5]), reverse=True)
    sample("after scan", Normal(total, 0.5), obs=3.25)


def with_delta(mu):
    sample("after delta", Normal(sample("point", dist.Delta(2 * mu)), 2), obs=4.0)


PRIMITIVES = {
    with_obs_mask: (2, 1 / 2),
    with_sample_shape: (2, 1),
    with_param: (2, 1),
    with_module: (2, 1 / 4),
    with_plates: (2.5, 4 / 6),
    with_subsample: (2, 1),
    with_cond: (2, 2),
    with_scan: (2, 1.5),
    with_delta: (2, 1),
}


def with_block(mu):
    with handlers.block(hide=["hidden"]):
        sample("hidden", Normal(mu, 0.1), obs=-5.0)
        sample("shown", Normal(mu, 1), obs=2.0)


def with_condition(mu):
    with handlers.condition(data={"inner/given": 2.0}), handlers.scope(prefix="inner"):
        sample("given", Normal(mu, 1))


def with_substitute(mu):
    with handlers.substitute(data={"set": 2.0}):
        sample("set", Normal(mu, 1))


def with_replay(mu):
    with handlers.replay(
        trace={"again": {"type": "sample", "is_observed": False, "value": 2.0, "infer": {}}}
    ):
        sample("again", Normal(mu, 1))


def with_do(mu):
    with handlers.do(data={"cause": 3.0}):
        sample("effect", Normal(mu + sample("cause", Normal(mu, 1)), 1), obs=5.0)


def with_mask_and_scale(mu):
    with handlers.mask(mask=jnp.array([True, False])), handlers.scale(scale=3.0):
        sample("weighted", Normal(mu, 1).expand([2]), obs=jnp.array([2, NAN]))
        numpyro.factor("weighted factor", jnp.array([0, 5]) * mu)


def with_reparam(mu):
    with handlers.reparam(config={"centred": LocScaleReparam(0)}):
        sample("after reparam", Normal(sample("centred", Normal(mu, 1)), 1), obs=2.0)


def with_lift(mu):
    with handlers.lift(prior={"lifted": Normal(1, 1)}):
        sample("after lift", Normal(mu + numpyro.param("lifted", 0.0), 1), obs=3.0)


def with_uncondition(mu):
    with handlers.uncondition():
        sample("freed", Normal(mu, 1), obs=-9.0)
    with handlers.seed(rng_seed=1), handlers.infer_config(config_fn=lambda site: {"note": 1}):
        sample("after seed", Normal(sample("seeded", Normal(mu, 1)), 1), obs=2.0)


HANDLERS = {
    with_block: (2, 1),
    with_condition: (2, 1),
    with_substitute: (2, 1),
    with_replay: (2, 1),
    with_do: (2, 1),
    with_mask_and_scale: (2, 1 / 3),
    with_reparam: (2, 2),
    with_lift: (2, 2),
    with_uncondition: (2, 2),
}


def in_a_step(features, whole):
    """Two steps that hold the features. Something scored after them makes the episode run in one piece."""

    def model():
        means = {feature: sample(feature.__name__, Normal()) for feature in features}

        def step(carry, t):
            for feature, mu in means.items():
                feature(mu)

        wm.rollout(step, None, 2)
        if whole:
            numpyro.factor("end", 0.0)

    return Case(model, {}, {f.__name__: normal_mean(reading, reading) for f, reading in features.items()})


def around_a_rollout(whole):
    def model():
        mu = {name: sample(name, Normal()) for name in ("a", "b", "c", "d", "e", "f")}

        def step(carry, t):
            sample("given", Normal(mu["a"], 1))
            sample("set", Normal(mu["b"], 1))
            sample("effect", Normal(mu["c"] + sample("cause", Normal(mu["c"], 1)), 1), obs=5.0)
            sample("after reparam", Normal(sample("centred", Normal(mu["d"], 1)), 1), obs=2.0)
            sample("after lift", Normal(numpyro.param("lifted", 0.0), 1), obs=2.0)
            cond(t < 1, *[lambda mu: sample("in cond", Normal(mu, 1))] * 2, mu["e"])
            scan(lambda mu, _: (mu, sample("in scan", Normal(mu, 1))), mu["f"], None, length=3)

        given = {
            "given": np.array([1.0]),
            "in cond": np.array([1.0, 3]),
            "in scan": np.arange(6.0).reshape(2, 3),
        }
        with (
            handlers.condition(data=given),
            handlers.substitute(data={"set": 2.0}),
            handlers.do(data={"cause": np.array([4.0, 2])}),
            handlers.reparam(config={"centred": LocScaleReparam(0)}),
            handlers.lift(prior={"lifted": Normal()}),
        ):
            wm.rollout(step, None, 2)
        if whole:
            numpyro.factor("end", 0.0)

    readings = {"a": (1, 1), "b": (2, 0.5), "c": (2, 0.5), "d": (2, 1), "e": (2, 0.5), "f": (2.5, 1 / 6)}
    return Case(
        model, {}, {name: normal_mean(one) for name, one in (readings | {"lifted": (2, 0.5)}).items()}
    )


def weighted_rollout():
    mu = sample("mu", Normal())

    def step(carry, t):
        sample("y", Normal(sample("x", Normal(mu, 1)), 1))

    with handlers.scale(scale=np.array([2.0, 4, 1])), handlers.mask(mask=np.array([True, True, False])):
        wm.rollout(step, None, 3)


def hidden_rollout():
    mu = sample("mu", Normal())

    def step(carry, t):
        sample("hidden", Normal(mu, 0.1), obs=-5.0)
        sample("y", Normal(mu, 1), obs=-9.0)

    with handlers.scope(prefix="run"), handlers.uncondition(), handlers.block(hide=["hidden"]):
        wm.rollout(step, None, 4)


def priors():
    with handlers.scale(scale=9.0):
        sample("scaled", Normal(1, 1))
    numpyro.factor("own", Normal(1, 3).log_prob(sample("flat", Normal().mask(False))))
    partly = sample("partly flat", Normal().expand([2]).mask(np.array([True, False])))
    sample("second", Normal(partly[1], 2), obs=3.0)
    sample("reading", Normal(sample("improper", dist.ImproperUniform(constraints.real, (), ())), 1), obs=6.0)
    with handlers.mask(mask=np.array([True, False])):
        sample("padded reading", Normal(sample("padded", Normal().expand([2])), 1), obs=jnp.array([2, NAN]))


COVARIANCE = np.array([[1, 0.8, 0.5], [0.8, 1, 0.3], [0.5, 0.3, 1]])


def gaps():
    mu = {name: sample(name, Normal()) for name in "abcde"}
    sample("masked", Normal(mu["a"], 1).expand([2, 2]).to_event(1).mask(np.array([True, False])))
    sample("correlated", dist.MultivariateNormal(jnp.full(3, mu["b"]), COVARIANCE))
    sample("low rank", dist.LowRankMultivariateNormal(jnp.full(2, mu["c"]), jnp.ones((2, 1)), jnp.ones(2)))
    sample("pose", wm.NormalPose(wm.pose.make(jnp.full(3, mu["d"])), 1.0, 0.1))
    scan(lambda mu, _: (mu, sample("series", Normal(mu, 1))), mu["e"], None, length=9)


GAPS = {
    "masked": [[2, NAN], [7, 7]],
    "correlated": [1, 3, NAN],
    "low rank": [NAN, 2],
    "pose": [1, NAN, 3, NAN, NAN, NAN, NAN],
    "series": [1, NAN, 3],
}
GAP_READINGS = {"a": (2, 1), "b": (2, 0.9), "c": (2, 2), "d": (2, 0.5), "e": (2, 0.5)}


def vectors():
    sample("compass", dist.VonMises(sample("heading", dist.VonMises(3.0, 2.0)), 20.0), obs=-3.1)
    sample(
        "counts",
        dist.Multinomial(20, sample("shares", dist.Dirichlet(jnp.ones(3)))),
        obs=np.array([4, 6, 10]),
    )
    sample("zero sum", dist.ZeroSumNormal(1.0, (3,)))
    direction = sample("direction", dist.ProjectedNormal(jnp.zeros(3)))
    numpyro.factor("pull", 10 * direction[2])
    ordered = sample("ordered", dist.ImproperUniform(constraints.ordered_vector, (), (2,)))
    numpyro.factor("both normal", Normal().log_prob(ordered).sum())
    sample("in ball", dist.ImproperUniform(constraints.l1_ball, (), (2,)))


RESULTANT = 2 * np.exp(3j) + 20 * np.exp(-3.1j)
VECTORS = {
    (lambda draws: np.angle(np.exp(1j * draws["heading"]) / RESULTANT)): moments(
        stats.vonmises(abs(RESULTANT))
    ),
    "shares": moments(stats.beta([5, 7, 11], [18, 16, 12])),
    "zero sum": (0, (2 / 3) ** 0.5),
    (lambda draws: draws["direction"][:, 0]): (0, 0.3),  # von Mises-Fisher: the variance is (1 - 1/k) / k
    "ordered": (np.array([-1, 1]) / np.pi**0.5, (1 - 1 / np.pi) ** 0.5),
    "in ball": (0, 6**-0.5),
}


def matrices_and_bounds():
    sample("cholesky", dist.LKJCholesky(2, 4.0))
    sample("correlation", dist.LKJ(2, 4.0))
    sample("covariance", dist.Wishart(12.0, jnp.eye(2)))
    sample("factor", dist.WishartCholesky(12.0, jnp.eye(2)))
    sample("part", dist.Uniform(0, sample("length", dist.Uniform(1, 3))))


def bounded_reading():
    sample("largest", dist.Uniform(0, sample("limit", dist.Pareto(1.0, 9.0)), validate_args=False))


MATRICES = {
    (lambda draws: draws["cholesky"][:, 1, 0]): (0, 1 / 3),
    (lambda draws: draws["correlation"][:, 1, 0]): (0, 1 / 3),
    "covariance": (12 * np.eye(2), (12 + 12 * np.eye(2)) ** 0.5),
    (lambda draws: draws["factor"][:, 0, 0]): moments(stats.chi(12)),
    "part": (1, (4 / 9) ** 0.5),
}


def integers():
    sample("reading", Normal(sample("coin", dist.Bernoulli(0.5)), 1), obs=1.5)
    sample("heads", dist.Binomial(sample("tosses", dist.Poisson(6.0)), 0.5), obs=4)
    sample("pick", dist.DiscreteUniform(0, sample("die", dist.Categorical(jnp.ones(3) / 3))), obs=1)


def keyed():
    mu = {name: sample(name, Normal()) for name in "abcd"}

    def step(carry, t):
        sample("noisy", Normal(mu["a"] + jax.random.normal(numpyro.prng_key()), 1), obs=2.0)
        sample("biased", Normal(mu["b"] + numpyro.param("bias", jax.random.normal), 1), obs=2.0)
        with handlers.block():
            noise = sample("blocked", Normal())
        sample("after block", Normal(mu["c"] + noise, 1), obs=2.0)
        vector = sample("vector", dist.MultivariateNormal(jnp.zeros(2), COVARIANCE[:2, :2]))
        sample("after gap", Normal(mu["d"] + vector[1], 0.8), obs=2.8)

    wm.rollout(step, None, 2)


def unseen_image(feeds):
    def model():
        mu = sample("mu", Normal())

        def step(carry, t):
            image = sample("image", Normal(mu, 16).expand([16, 16]).to_event(2))
            sample("y", Normal(image.mean() if feeds else mu, 1), obs=2.0)

        wm.rollout(step, None, 2)

    return model


def only(distribution):
    return lambda: sample("x", distribution(sample("mu", dist.LogNormal())))


def by_all(message):
    return dict.fromkeys(METHODS, message)


def by_gradients(message):
    return {"NUTS": message, "SVI": message}


CASES = {
    "primitives in a step": in_a_step(PRIMITIVES, whole=False),
    "primitives in one piece": in_a_step(PRIMITIVES, whole=True),
    "handlers in a step": in_a_step(HANDLERS, whole=False),
    "handlers around a rollout": around_a_rollout(whole=False),
    "handlers around one piece": around_a_rollout(whole=True),
    "mask and scale around a rollout": Case(
        weighted_rollout, {"y": [2.0, 3, 50]}, {"mu": normal_mean((2, 1), (3, 0.5))}
    ),
    "scope, block and uncondition around a rollout": Case(
        hidden_rollout, {"run/y": [1, NAN, 3]}, {"mu": normal_mean((2, 0.5))}
    ),
    "scaled, flat and padded priors": Case(
        priors,
        {},
        {
            "scaled": (1, 1 / 3),
            "flat": (1, 3),
            "partly flat": ([0, 3], [1, 2]),
            "improper": (6, 1),
            "padded": ([1, 0], [0.5**0.5, 1]),
        },
    ),
    "gaps": Case(gaps, GAPS, {name: normal_mean(reading) for name, reading in GAP_READINGS.items()}),
    "directions and vectors": Case(vectors, {}, VECTORS, is_normal=False),
    "matrices and bounds": Case(matrices_and_bounds, {}, MATRICES, is_normal=False),
    "a reading that bounds a latent": Case(
        bounded_reading,
        {"largest": 1.1},
        {(lambda draws: np.log(draws["limit"])): (np.log(1.1) + 0.1, 0.1)},
        {"SVI": "'largest' has no density at"},
    ),
    "integers": Case(
        integers,
        {},
        {"coin": moments(stats.bernoulli(special.expit(1))), "tosses": (7, 3**0.5), "die": (1.4, 0.24**0.5)},
        by_gradients("'coin' is discrete"),
    ),
    "noise from a key": Case(
        keyed,
        {"vector": [[1, NAN], [1, NAN]]},
        {name: normal_mean((2, variance)) for name, variance in {"a": 1, "b": 1.5, "c": 1, "d": 0.5}.items()},
        by_gradients(r"gap that was not observed in 'vector', and on noise .* numpyro.prng_key\(\)"),
    ),
    "an unseen image that is used": Case(
        unseen_image(True), {}, {"mu": normal_mean((2, 1))}, by_gradients("'image', which is not observed")
    ),
    "part of a simplex": Case(
        only(lambda mu: dist.Dirichlet(jnp.full(3, mu))),
        {"x": [0.5, NAN, NAN]},
        {},
        by_all("'x' has a gap in part of one Dirichlet"),
    ),
    "counts with a fixed total": Case(
        only(lambda mu: dist.Multinomial(3, jnp.ones(2) / 2)), {}, {}, by_all("'x' has a support")
    ),
}


# The models that are slowest to compile each have one method that is not run every time.
LONG = {
    "primitives in one piece": "SVI",
    "handlers in a step": "SVI",
    "handlers around a rollout": "SVI",
    "handlers around one piece": "SMC",
    "matrices and bounds": "SVI",
    "gaps": "NUTS",
}


def methods_for(name):
    """NUTS and SVI differentiate one density. Where SVI is exact it is enough, and it compiles far sooner."""
    case = CASES[name]
    is_left_to_svi = case.is_normal and not case.refused and name != "gaps"
    methods = [method for method in METHODS if not (method == "NUTS" and is_left_to_svi)]
    return [pytest.param(name, each, marks=[pytest.mark.long] * (LONG.get(name) == each)) for each in methods]


@pytest.mark.parametrize(("name", "method"), [each for name in CASES for each in methods_for(name)])
@jax.numpy_rank_promotion("allow")  # NumPyro's own distributions need it
def test_a_method_is_exact_or_refuses(name, method):
    case = CASES[name]
    if method in (case.refused or {}):
        with pytest.raises(ValueError, match=case.refused[method]):
            wm.infer(case.model, case.observed, METHODS[method], key=KEY)
        return
    draws = wm.infer(case.model, case.observed, METHODS[method], key=KEY).draws
    # In deviations. SVI is a normal approximation, which a skewed posterior shifts and narrows.
    tolerance = 0.15 if case.is_normal or method != "SVI" else 0.3
    for what, (mean, deviation) in case.exact.items():
        found = what(draws) if callable(what) else draws[what]
        np.testing.assert_allclose(
            (found.mean(axis=0) - mean) / deviation, 0, atol=tolerance, err_msg=str(what)
        )
        np.testing.assert_allclose(found.std(axis=0) / deviation, 1, atol=tolerance, err_msg=str(what))


@pytest.mark.parametrize("feeds", [False, True])
def test_the_key_matters_only_if_the_density_can_depend_on_it(feeds):
    assert wm.inference.Problem.of(unseen_image(feeds), {})._structure.hidden == feeds


def test_noise_that_lasts_cannot_be_forecast():
    posterior = wm.Posterior({name: np.zeros(8, np.float32) for name in "abcd"}, steps=1)
    with pytest.raises(ValueError, match="a param's random initialiser"):
        wm.forecast(keyed, posterior, 1, key=KEY)


@pytest.mark.parametrize("method", [wm.NUTS(40, warmup=40, chains=1), wm.SVI(80)], ids=["NUTS", "SVI"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_segments_report_progress_and_change_no_draw(method, monkeypatch):
    shares = []
    monkeypatch.setattr(
        _gradients, "bar", lambda title: nullcontext(lambda share, status: shares.append(share))
    )
    problem = wm.inference.Problem.of(weighted_rollout, {"y": [2.0]})
    usual = method(problem, KEY)
    shares.clear()
    monkeypatch.setattr(_gradients, "SEGMENT_SECONDS", 0)
    slow = method(problem, KEY)
    np.testing.assert_allclose(shares, np.arange(1, 81) / 80)
    np.testing.assert_equal(slow.draws, usual.draws)
