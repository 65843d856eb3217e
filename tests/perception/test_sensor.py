import jax
import numpy as np
import numpyro
import pytest
from scipy import ndimage

import worldmodel as wm
from worldmodel.inference.smc._guides import Guide, Modes
from worldmodel.perception import SensorNoise, best_pose, pose_error
from worldmodel.perception._features import features_of

CAMERA = wm.Camera(320, 240, 300, 300, 159.5, 119.5)
LENS = 300, 300, 159.5, 119.5
BRICK = wm.Body.box("brick", (0.12, 0.08, 0.05))
WORLD = wm.World([BRICK], floor=False)
TURN = np.array([0.8, 0.4, 0.3, 0.33]) / np.linalg.norm([0.8, 0.4, 0.3, 0.33])


def noise(seed, width):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(240, 320)), width)
    return field / field.std()


@pytest.mark.parametrize(("width", "blur"), [(0, (1, 1)), (1.5, (1.7, 2.8)), (3, (3.3, 5.3))])
def test_noise_and_blur_are_read_from_a_frame(width, blur):
    """Under a Gaussian filter, second differences reach 0.6 of their full size at a lag of 1.45 widths."""
    slope = 1 / np.linspace(0.4, 1.6, 240)[:, None] + np.zeros(320)
    slope[60:120, 100:180] = 0.55
    seen = features_of(slope + 0.003 * slope**2 * noise(0, width), LENS)
    for row in (40, 140, 200):
        assert np.median(seen.noise[row, :90]) == pytest.approx(0.003 * slope[row, 0] ** 2, rel=0.35)
    assert blur[0] <= seen.blur <= blur[1]
    assert (seen.plane_size[130:] > 0.5).mean() > 0.9
    assert seen.plane_size[65:115, 105:175].max() < 0.2


def test_no_patch_of_a_far_noisy_wall_rivals_the_body():
    render, rng = wm.renderer(WORLD, CAMERA), np.random.default_rng(0)
    truth = np.append((0.1, 0, 0.6), TURN)
    drawn = np.asarray(render(WORLD.scene(truth[None])).depth)
    frame = np.where(drawn > 0, drawn + 0.002 * noise(0, 2), 4 + 0.08 * noise(1, 2))
    on_wall = np.hstack([rng.uniform((-1.5, -1, 3.8), (1.5, 1, 4.2), (300, 3)), rng.normal(size=(300, 4))])
    score = jax.jit(jax.vmap(lambda pose: SensorNoise(render, WORLD.scene(pose[None])).log_prob(frame)))
    at_truth, beside, *others = score(np.vstack([truth, truth + 0.01 * np.eye(7)[2], on_wall]))
    assert max(others) < 2
    assert SensorNoise(render, WORLD.scene(truth[None])).log_prob(0 * frame) == 0
    assert at_truth > max(30, beside + 10)


def test_a_guide_has_the_density_of_its_samples():
    """The mean of p / q over draws from q is 1, with most of p's mass at a mode of q that is far from the origin."""
    matrices = np.asarray(wm.pose.to_matrix(np.array([np.append((0.1, 0, 0.6), TURN), np.eye(7)[3]])), float)
    roots = np.stack([np.diag([0.02] * 3 + [0.3] * 3) + 0.005 * np.eye(6, k=-1)] * 2)
    guide = Guide.of([Modes(matrices, np.array([0.02, 0, 0.01]), roots, np.array([3.0, 1]))], 3)
    prior = wm.UniformPose((-1, -1, -1), (1, 1, 1))
    near = wm.NormalPose(
        wm.pose.compose(np.append((0.1, 0, 0.6), TURN), wm.pose.make((-0.02, 0, -0.01))), 0.015, 0.25
    )

    def ratios(key):
        value = guide.sample(key, prior.sample(jax.random.fold_in(key, 9)))
        own = guide.log_prob(value, prior.log_prob(value))[0]
        return jax.numpy.exp(jax.numpy.stack([near.log_prob(value), prior.log_prob(value)]) - own)

    found = jax.jit(jax.vmap(ratios))(jax.random.split(jax.random.key(0), 40_000))
    np.testing.assert_allclose(found.mean(axis=0), 1, atol=0.03)


def test_pose_error_is_add_and_ignores_symmetry(tmp_path):
    (tmp_path / "wedge.obj").write_text(
        "v 0 0 0\nv .2 0 0\nv 0 .1 0\nv 0 0 .1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
    )
    wedge, rest, half_turn = wm.Body.mesh("wedge", tmp_path / "wedge.obj"), np.eye(7)[3], np.eye(7)[6]
    assert pose_error(wedge, half_turn, rest) == pytest.approx((0.4 + 0.2) / 4)
    assert pose_error(BRICK, half_turn, rest) == pytest.approx(0, abs=1e-6)
    draws = np.repeat([rest, half_turn], (70, 30), axis=0)
    draws[:, :3] += np.random.default_rng(0).normal(0, 0.001, (100, 3))
    pose, probability = best_pose(wedge, draws)
    assert (probability, best_pose(BRICK, draws)[1]) == (69 / 99, 1)
    assert pose_error(wedge, pose, rest) < 0.001


def test_copies_of_one_draw_are_no_evidence_for_it():
    brick, rng = wm.Body.box("brick", (0.1, 0.1, 0.1)), np.random.default_rng(0)
    apart, close = (np.asarray(wm.pose.make(rng.normal(0, spread, (4, 3)))) for spread in (1, 0.001))
    scores = [
        wm.perception.best_pose(brick, np.repeat(draws, 8, axis=0))[1] for draws in (apart, close, close[:1])
    ]
    assert scores == [0, 1, 0.5]


def test_mistakes_are_named():
    render, scene = wm.renderer(WORLD, CAMERA), WORLD.scene(wm.pose.make((0, 0, 1))[None])
    with pytest.raises(TypeError, match="takes a renderer and then a scene"):
        SensorNoise(render(scene).depth, 0.01)
    with pytest.raises(ValueError, match="the channel 'segmentation'"):
        SensorNoise(wm.renderer(WORLD, CAMERA, channels=["depth"]), scene)
    with pytest.raises(ValueError, match="give color=True"):
        SensorNoise(render, scene).log_prob(np.zeros((240, 320, 4)))

    def episode():
        numpyro.sample("frame", SensorNoise(render, scene, color=True))

    with pytest.warns(UserWarning, match="divide them by 255"):
        wm.inference.Problem.of(episode, {"frame": np.full((240, 320, 4), 200.0)})
    with pytest.warns(UserWarning, match="millimetres"):
        wm.inference.Problem.of(episode, {"frame": np.full((240, 320, 4), (1, 1, 1, 900.0))})
