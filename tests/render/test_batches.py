"""A renderer under JAX's transformations, on several threads, and over its whole life."""

import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import worldmodel as wm
from worldmodel_renderers._raster import Raster


def assert_same(a, b):
    """To rounding: XLA compiles the same arithmetic differently for another batch size."""
    assert np.mean(abs(a.depth - b.depth) < 1e-4) > 0.999
    assert np.mean(a.segmentation == b.segmentation) > 0.999


def counting(calls):
    class Counting(Raster):
        def render_batch(self, views, out):
            calls.append(len(views.pose))
            super().render_batch(views, out)

    return Counting


@pytest.mark.parametrize("traced", [False, True], ids=["host", "jax"])
def test_nested_batch_axes_make_one_host_call(traced, world, camera, poses):
    eyes = np.array([wm.Camera.look_at((x, -1.6, 1), (0, 0, 0), 8, 8).pose for x in np.linspace(-1, 1, 5)])
    calls, scale = [], np.linspace(0.8, 1.2, 5)
    with wm.renderer(world, camera, "jax" if traced else counting(calls)) as render:

        def frame(pose, eye, scale):
            return render(world.scene(pose, scale=scale), eye)

        frames = jax.jit(jax.vmap(jax.vmap(frame, (None, 0, None)), (0, None, None)))(poses[:4], eyes, scale)
        frames = jax.device_get(frames)
        assert frames.depth.shape == (4, 5, 60, 80)
        assert calls == ([] if traced else [20])
        for i, j in np.ndindex(4, 5):
            assert_same(jax.tree.map(lambda x, at=(i, j): x[at], frames), frame(poses[i], eyes[j], scale))


@pytest.mark.parametrize("name", ["raster", "jax"])
def test_scan_inside_shard_map(name, world, camera, poses):
    with wm.renderer(world, camera, name) as render:

        def video(poses):
            return jax.lax.scan(lambda _, pose: (None, render(world.scene(pose))), None, poses)[1]

        mesh = jax.sharding.Mesh(jax.devices(), ("devices",))
        sharded = jax.shard_map(
            jax.vmap(video), mesh=mesh, in_specs=jax.P("devices"), out_specs=jax.P("devices")
        )
        frames = jax.device_get(jax.jit(sharded)(poses.reshape(4, 3, 5, 7)))
    with wm.renderer(world, camera) as render:
        assert_same(jax.tree.map(lambda x: x[3, 1], frames), render(world.scene(poses[10])))


@pytest.mark.parametrize("name", ["raster", "pyrender"])
def test_threads_and_a_second_renderer(name, need, world, camera, poses):
    scenes = [world.scene(pose) for pose in poses[:10]]
    with wm.renderer(world, camera, need(name)) as bystander:
        serial = [bystander(scene).depth for scene in scenes]
        for _ in range(2):
            with wm.renderer(world, camera, name) as render, ThreadPoolExecutor(4) as pool:
                for depths in pool.map(lambda _, render=render: [render(s).depth for s in scenes], range(4)):
                    np.testing.assert_array_equal(depths, serial)
        # Neither closing a renderer nor dropping one unclosed disturbs another.
        wm.renderer(world, camera, name, ["rgb"])(scenes[0])
        gc.collect()
        np.testing.assert_array_equal(bystander(scenes[0]).depth, serial[0])


def test_sharing_out_a_batch_and_drawing_still_bodies_once_change_no_pixel(world, camera, poses):
    batch = np.tile(poses, (20, 1, 1))
    batch[:, [1, 4]] = poses[0, [1, 4]]
    batch[:, 3] = batch[:, 0]
    restless = batch.copy()
    restless[1::2] = poses[5]
    channels = ("depth", "segmentation", "rgb", "normals")
    with (
        wm.renderer(world, camera, channels=channels) as many,
        wm.renderer(world, camera, channels=channels, threads=1) as one,
    ):
        shared, plain = (
            jax.vmap(lambda p, r=r: r(world.scene(p)))(b) for r, b in ((many, batch), (one, restless))
        )
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a[::2], b[::2]), shared, plain)


@pytest.mark.parametrize("channel", ["depth", "segmentation", "rgb", "normals"])
def test_a_channel_is_the_same_alone(channel, world, camera, poses):
    frames = []
    for channels in ([channel], ["depth", "segmentation", "rgb", "normals"]):
        with wm.renderer(world, camera, channels=channels) as render:
            frames.append(jax.vmap(lambda p, render=render: render(world.scene(p)))(poses))
    np.testing.assert_array_equal(*(getattr(frame, channel) for frame in frames))
    assert len(jax.tree.leaves(frames[0])) == 2


@pytest.mark.parametrize("name", ["raster", "jax", "pyrender"])
def test_a_window_is_a_slice_of_the_image(name, need, world, camera, poses):
    scene, channels = world.scene(poses[0]), ("depth", "segmentation", "points")
    with wm.renderer(world, camera, need(name), channels, window=(20, 33)) as render:
        windows = jax.vmap(lambda corner: render(scene, corner=corner))(np.array([(15, 21), (-5, 500)]))
    with wm.renderer(world, camera, "pyrender" if name == "pyrender" else "raster", channels) as render:
        whole = render(scene)
    for index, (top, left) in enumerate([(15, 21), (0, 80 - 33)]):
        for channel in channels:
            expected = getattr(whole, channel)[top : top + 20, left : left + 33]
            np.testing.assert_allclose(getattr(windows, channel)[index], expected, atol=1e-4)


def test_a_mounted_camera_moves_with_its_body(world, poses):
    scene = world.scene(poses[0])
    camera = wm.Camera.look_at((0.3, 0.3, 0.6), (0, 0, 0), 40, 30, fov=90, far=3)
    with wm.renderer(world, camera, mount="sphere") as mounted, wm.renderer(world, camera) as free:
        assert_same(mounted(scene), free(scene, wm.pose.compose(poses[0, 1], np.array(camera.pose))))
        assert mounted(scene).segmentation[15, 20] == 1


@pytest.mark.parametrize("name", ["raster", "jax", "pyrender"])
def test_a_pose_that_is_not_finite_spoils_its_own_frame_only(name, need, world, camera, poses):
    batch, present, eyes = (
        np.repeat(poses[:1], 6, axis=0),
        np.ones((6, 5), bool),
        np.tile(camera.pose, (6, 1)),
    )
    batch[1, 4, 0], batch[2, 0, 5], batch[3, 2, 3:], eyes[4, 1] = np.nan, np.inf, 0, np.nan
    batch[5, 1], present[5, 1] = np.nan, False
    with wm.renderer(world, camera, need(name)) as render:
        frames = jax.vmap(lambda p, shown, eye: render(world.scene(p, present=shown), eye))(
            batch, present, eyes
        )
    assert frames.valid.tolist() == [True, False, False, False, False, True]
    assert np.isnan(frames.depth[1:5]).all()
    assert np.isfinite(frames.depth[::5]).all()


def test_closing_waits_for_frames_that_are_still_to_come(world, camera, poses):
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 30, lambda _, y: jnp.tanh(y @ y), x)[0, 0] * 0)
    with wm.renderer(world, camera) as render:
        draw = jax.jit(lambda shift: render(world.scene(poses[0] + shift)).depth)
        expected = draw(slow(jnp.ones((500, 500)))).block_until_ready()
        pending = draw(slow(jnp.ones((500, 500))))
    np.testing.assert_array_equal(pending, expected)
    with pytest.raises(RuntimeError, match="closed"):
        render(world.scene(poses[0]))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["raster", "pyrender"])
def test_renderers_leave_no_threads_or_files_behind(name, need, world, camera, poses):
    def cycle(times):
        for _ in range(times):
            with wm.renderer(world, camera, need(name)) as render:
                render(scene)
        return threading.active_count(), *(len(os.listdir(f"/proc/self/{part}")) for part in ("task", "fd"))  # noqa: PTH208

    scene = world.scene(poses[0])
    before, after = cycle(2), cycle(15)
    # The kernel can list a thread for a moment after it has been joined.
    assert all(now <= then + 1 for then, now in zip(before, after, strict=True))


def run_python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | environment
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_warnings_are_heard_while_raster_compiles_for_the_first_time(tmp_path):
    program = """
import time, warnings
from worldmodel_renderers import Setup, _protocol, _raster, shapes
setup = Setup((shapes.Box((1, 1, 1)),), True, 5, 4, 9.0, 9.0, 2.0, 2.0, 0.1, 9.0, ("depth",))
raster, said = _raster.Raster(setup), 0
with warnings.catch_warnings(record=True, action="always") as heard:
    while raster._compiling.is_alive():
        warnings.warn("mine")
        said += 1
        time.sleep(0.01)
raster.render_batch(_protocol.empty_views(1, 1), setup.empty(1))
assert len(heard) == said > 0
assert _raster.draw_frames.stats.cache_hits and not _raster.draw_frames.stats.cache_misses
"""
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"NUMBA_CACHE_DIR": tmp_path}, check=True
    )


def test_the_package_is_light_to_import():
    loaded = run_python("import sys, worldmodel_renderers; print(*sys.modules)").split()
    assert not {"numba", "jax", "pyrender", "OpenGL", "scipy", "worldmodel"} & set(loaded)


@pytest.mark.parametrize("first", ["import mujoco", "import OpenGL.GL"])
def test_pyrender_coexists_with_mujoco_and_changes_no_setting(first, need):
    need("pyrender")
    run_python(
        f"import os, worldmodel_renderers as r; {first}; before = dict(os.environ)\n"
        "assert not any(r.check('pyrender').values()) and before == dict(os.environ)\n"
        "import mujoco; mujoco.MjModel.from_xml_string('<mujoco/>')"
    )


def test_pyrender_without_egl_says_what_to_install():
    code = (
        "import worldmodel_renderers as r\ntry: r.check('pyrender')\nexcept ValueError as error: print(error)"
    )
    assert "apt-get install libegl1" in run_python(
        code, __EGL_VENDOR_LIBRARY_FILENAMES="", EGL_DEVICE_ID="99"
    )


def test_the_groups_of_frames_that_an_accelerator_takes_give_the_same_images(
    monkeypatch, world, camera, poses
):
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    monkeypatch.setattr("worldmodel_renderers._jax.screen.VALUES_IN_GROUP", 27_000)  # four frames
    with wm.renderer(world, camera, "jax") as traced, wm.renderer(world, camera) as host:
        assert_same(*(jax.jit(jax.vmap(lambda p, r=r: r(world.scene(p))))(poses) for r in (traced, host)))
