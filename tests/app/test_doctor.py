import shutil

import jax
import numpy as np

import worldmodel as wm
from worldmodel._render import choice


def test_doctor_reports_devices_renderers_and_caches(run, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "worldmodel/convex-parts").mkdir(parents=True)
    (tmp_path / "worldmodel/convex-parts/mug.npz").write_bytes(bytes(1_500_000))
    monkeypatch.setattr(shutil, "which", lambda name: name == "nvidia-smi")
    result = run("doctor")
    assert result.status == 0
    assert result.out.count(": cpu, works") == 2
    for words in (
        f"jax {jax.__version__}",
        "JAX uses no GPU",
        "chooses raster",
        "convex-parts (1 files, 1.5 MB)",
    ):
        assert words in result.out


def test_auto_chooses_by_device_and_options_and_always_has_gradients(monkeypatch):
    world = wm.World([wm.Body.sphere("ball", 0.5)], floor=False)
    camera = wm.Camera(9, 9, 9, 9, 4, 4)
    scene = world.scene(np.array([[0, 0, 2, 1, 0, 0, 0]]))

    def chosen(**options):
        with wm.renderer(world, camera, "auto", **options) as render:
            return repr(render).removeprefix("Renderer(").partition(",")[0]

    assert (chosen(), chosen(softness=1)) == ("raster", "jax")
    with wm.renderer(world, camera, "auto", "depth") as render:

        def centre(z):
            return render(scene.replace(pose=scene.pose.at[0, 2].set(z))).depth[4, 4]

        np.testing.assert_allclose(jax.jit(jax.value_and_grad(centre))(2.0), (1.5, 1), rtol=1e-5)

    monkeypatch.setattr(choice, "platform", lambda: "gpu")
    assert (chosen(), chosen(threads=1)) == ("jax", "raster")
