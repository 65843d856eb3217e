import base64
import io
import re

import jax
import numpy as np
from PIL import Image

import worldmodel as wm

MARKUP = "<script>&"


def cells(html):
    return re.findall(r"<td>(.*?)</td>", html)


def test_a_world_is_a_table_whose_names_stay_text():
    html = wm.World([wm.Body.sphere(MARKUP, 0.1, mass=2, actuated=True)])._repr_html_()
    assert cells(html) == ["&lt;script&gt;&amp;", "Sphere(radius=0.1)", "2", "0.5", "0", "actuated"]


def test_a_posterior_is_a_table_with_its_warnings():
    draws = {MARKUP: np.linspace(0, 1, 101), "many": np.zeros((101, 99))}
    html = wm.Posterior(draws, None, {"method": "a grid", "warnings": [f"{MARKUP} froze"]}, 0)._repr_html_()
    assert cells(html)[1:5] == ["0.5", "0.2915", "0.05", "0.95"]
    assert "and 60 more" in html
    assert "&amp; froze" in html
    assert "<script" not in html


def test_a_frame_is_a_picture_of_each_channel_and_a_batch_shows_its_first():
    world = wm.World([wm.Body.sphere("ball", 0.5)], floor=False)
    channels = ("rgb", "color", "depth", "segmentation", "normals", "points", "flow")
    with wm.renderer(world, wm.Camera(12, 9, 9, 9, 6, 4), channels=channels) as render:

        def look(x):
            scene = world.scene(wm.pose.make(jax.numpy.array([[x, 0, 2]])))
            return render(scene, next_scene=scene)

        frames = jax.jit(jax.vmap(look))(np.array([0.0, 9.0]))
        found = re.findall(r'base64,(.*?)" alt="(\w+), first of 2"', frames._repr_html_())
    shown = {name: np.array(Image.open(io.BytesIO(base64.b64decode(data)))) for data, name in found}
    assert {name: image.shape for name, image in shown.items()} == dict.fromkeys(channels, (9, 12, 3))
    np.testing.assert_array_equal(shown["rgb"], frames.rgb[0])
    np.testing.assert_array_equal(shown["color"], frames.rgb[0])
    np.testing.assert_array_equal(shown["depth"].any(axis=-1), frames.depth[0] > 0)
