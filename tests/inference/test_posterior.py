import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import worldmodel as wm


def saved_and_loaded(model, draws, folder):
    wm.infer(model, {}, lambda problem, key: wm.Posterior(draws), key=jax.random.key(0)).save(folder / "p.h5")
    return wm.Posterior.load(folder / "p.h5")


def test_a_rotation_is_printed_as_its_mean_and_its_spread_in_degrees(tmp_path):
    def model():
        numpyro.sample("poses", wm.UniformPose((0, 0, 0), (1, 1, 1)).expand([2]))

    poses = np.zeros((2, 2, 7))
    half = np.radians([80, 100]) / 2
    poses[:, 0, 3], poses[:, 1, 3], poses[:, 1, 6] = 1, np.cos(half), np.sin(half)
    poses[0, :, 3:] *= -1
    posterior = saved_and_loaded(model, {"poses": poses}, tmp_path)
    assert repr(posterior).splitlines()[-1].split() == [
        "poses[1,",
        "3:]",
        "0.707",
        "0.000",
        "0.000",
        "0.707",
        "10°",
    ]
    assert "<td>poses[1, 3:]</td><td>0.707 0.000 0.000 0.707</td><td>10°</td>" in posterior._repr_html_()


def test_an_angle_is_summarised_on_the_circle(tmp_path):
    angles = np.random.default_rng(0).normal(3.1, 0.2, 20_000)
    posterior = saved_and_loaded(
        lambda: numpyro.sample("heading", dist.VonMises(0, 1)),
        {"heading": np.angle(np.exp(1j * angles))},
        tmp_path,
    )
    expected = {"mean": 3.1, "sd": 0.2, "5%": 2.771, "50%": 3.1, "95%": 3.429}
    assert posterior.summary()["heading"] == pytest.approx(expected, abs=0.01)


def test_draws_alone_make_a_posterior():
    posterior = wm.Posterior({"x": jax.numpy.arange(3.0)})
    assert isinstance(posterior.draws["x"], np.ndarray)
    assert repr(posterior).startswith("Posterior, 3 draws")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([np.zeros(3)], "a dict of arrays by site name"),
        ([{"x": 1.0}], "a row for each draw"),
        ([{"x": []}], "a row for each draw"),
        ([{"x": ["a"]}], "not an array of numbers"),
        ([{"x": [1], "y": [1, 2]}], "the same number of draws"),
        ([{"x": [1]}, np.zeros(2)], "log_evidence must be one number"),
        ([{"x": [1]}, None, []], "diagnostics must be a dict"),
        ([{"x": [1]}, None, {"warnings": "stuck"}], "a list of strings"),
    ],
)
def test_wrong_arguments_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wm.Posterior(*arguments)
