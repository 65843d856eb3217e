"""A user's own renderer: the forms it can take, the mistakes it can make, and a pool of processes."""

import os
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import worldmodel as wm
from worldmodel._app.cli import main
from worldmodel._runtime.host_errors import original_errors


def flat(setup, view, offset=0.0):
    """Fills the image with the first body's depth."""
    size = setup.height, setup.width
    return {"depth": np.full(size, view.pose[0, 2, 3] + offset), "segmentation": np.zeros(size, int)}


class OneFrame:
    def __init__(self, setup, offset=0.0):
        self.setup, self.offset = setup, offset

    def render(self, view):
        return flat(self.setup, view, self.offset)


class BatchFirst(OneFrame):
    def render_batch(self, views, out):
        out["depth"][:] = views.pose[:, 0, 2, 3, None, None] + self.offset
        out["segmentation"][:] = 0


class Traceable(OneFrame):
    def trace(self, view):
        size = self.setup.height, self.setup.width
        return {
            "depth": jnp.full(size, view.pose[0, 2, 3] + self.offset),
            "segmentation": jnp.zeros(size, int),
        }


@pytest.fixture(scope="module")
def ball():
    return wm.World([wm.Body.sphere("ball", radius=0.1)])


CAMERA = wm.Camera(8, 6, 10, 10, 4, 3)


def depths(render, heights):
    def one(z):
        return render(render.world.scene(wm.pose.make(jnp.array([0, 0, 1]) * z)[None])).depth[0, 0]

    with original_errors():
        return jax.jit(jax.vmap(one))(jnp.array(heights)).tolist()


@pytest.mark.parametrize("own", [flat, OneFrame, BatchFirst, Traceable, f"{__name__}:flat"])
def test_every_form_is_batched_and_takes_options(own, ball):
    with wm.renderer(ball, CAMERA, own, ("depth", "segmentation", "points"), offset=0.5) as render:
        assert depths(render, [1.0, 2.0, 3.0]) == [1.5, 2.5, 3.5]


def test_a_renderer_is_made_called_and_closed_on_one_thread(ball):
    threads = []

    class Stateful:
        def __init__(self, setup):
            self.setup = setup
            self.close()

        def render(self, view):
            self.close()
            return flat(self.setup, view)

        def close(self):
            threads.append(threading.get_ident())

    with wm.renderer(ball, CAMERA, Stateful) as render:
        depths(render, [1.0, 2.0])
    render.close()
    assert len(threads) == 4
    assert len(set(threads) - {threading.get_ident()}) == len(set(threads)) == 1


@pytest.mark.parametrize(
    ("images", "words"),
    [
        (np.zeros((6, 8)), "must return a dict"),
        ({"depth": np.zeros((6, 8))}, "without 'segmentation'"),
        ({"depth": np.zeros((8, 6))}, r"depth of shape \(8, 6\).*\(6, 8\)"),
        ({"depth": np.full((6, 8), np.inf), "segmentation": np.zeros((6, 8), int)}, "nothing is hit, give 0"),
        ({"depth": np.zeros((6, 8)), "segmentation": np.zeros((6, 8))}, "segmentation as float64, not int32"),
    ],
)
def test_a_wrong_result_is_named(images, words, ball):
    with (
        wm.renderer(ball, CAMERA, lambda setup, view: images) as render,
        pytest.raises(ValueError, match=words),
    ):
        depths(render, [1.0])


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"backend": "pyrendr"}, "Did you mean 'pyrender'"),
        ({"backend": "absent_module:draw"}, "cannot be loaded: No module named 'absent_module'"),
        ({"backend": OneFrame(None)}, "not an instance"),
        ({"backend": dict}, "needs a method render"),
        ({"channels": ["normal"]}, "Did you mean 'normals'"),
        ({"channels": []}, "channels is empty"),
        ({"backend": flat, "channels": ["rgb"]}, "flat has no channel 'rgb'"),
        ({"softness": 1}, "own options are: threads"),
        ({"threads": 0}, "threads must be"),
        ({"backend": "jax", "softness": -1}, "softness must be"),
        ({"backend": "jax", "processes": 2}, "cannot use processes"),
        ({"mount": "bal"}, "Did you mean 'ball'"),
        ({"window": (7, 8)}, "window rows must be a whole number from 1 to 6"),
        ({"max_triangles": 0}, "max_triangles must be"),
        ({"gradients_from": "jax"}, "differentiable renderer, such as"),
    ],
)
def test_a_wrong_argument_is_named(keywords, words, ball):
    with pytest.raises(ValueError, match=words):
        wm.renderer(ball, CAMERA, **keywords)


def test_a_wrong_call_is_named(ball):
    scene = ball.scene(wm.pose.make()[None])
    with wm.renderer(ball, CAMERA, channels=["rgb"]) as render:
        with pytest.raises(ValueError, match="several cameras"):
            render(scene, np.zeros((2, 7)))
        with pytest.raises(ValueError, match="vmap"):
            render(jax.tree.map(lambda x: x[None], scene))
        with pytest.raises(ValueError, match="two integers"):
            render(scene, corner=(0.5, 1))
        with pytest.raises(ValueError, match="light's direction must be three numbers"):
            render(scene, light=wm.Light(direction=1.0))
        with pytest.raises(ValueError, match="only 'flow' uses"):
            render(scene, next_scene=scene)


def test_processes_report_a_crash_a_hang_and_an_exception_and_go_on(ball):
    # Defined here so that it travels to the processes by value.
    def fragile(setup, view):
        z, size = view.pose[0, 2, 3], (setup.height, setup.width)
        if z == 13:
            os._exit(1)
        if z == 14:
            time.sleep(600)
        if z == 15:
            raise KeyError("no such material")
        return {"depth": np.full(size, z if z else float(os.getpid()))}

    with wm.renderer(ball, CAMERA, fragile, ["depth"], processes=2, timeout=3) as render:
        assert depths(render, [1.0, 2.0, 3.0]) == [1, 2, 3]
        for z, error, words in [
            (13.0, RuntimeError, "fragile crashed"),
            (14.0, TimeoutError, "no result for 3 s"),
            (15.0, KeyError, "material"),
        ]:
            with pytest.raises(error, match=words):
                depths(render, [1.0, z, 3.0])
        (process,) = depths(render, [0.0])
    assert process != os.getpid()
    with pytest.raises(ProcessLookupError):
        os.kill(int(process), 0)


def test_pyrender_draws_the_same_in_processes(need, world, camera, poses):
    frames = []
    for processes in (None, 2):
        with wm.renderer(world, camera, need("pyrender"), processes=processes) as render:
            frames.append(jax.vmap(lambda pose, render=render: render(world.scene(pose)))(poses))
    jax.tree.map(np.testing.assert_array_equal, *frames)


def test_the_example_package_runs_tabletop_by_one_config_line(need, tmp_path):
    command = ["simulate", "tabletop", "--episodes", "2", "--set", f"renderer={need('embree')}"]
    assert main([*command, "--out", str(tmp_path / "run")]) == 0
    assert wm.store.open(tmp_path / "run")[1]["depth"].mean() > 0.5
