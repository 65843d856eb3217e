import base64
import re
import socket
import sys
from collections import defaultdict
from dataclasses import replace

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import rich
import viser
import zstandard
from scipy.spatial.transform import Rotation

import worldmodel as wm

MARKUP = "</script><b>"
RADIUS, STEPS, KEY = 0.2, 4, jax.random.key(0)
WORLD = wm.World(
    [wm.Body.sphere("ball", RADIUS, color=(1, 0, 0)), wm.Body.box(MARKUP, (0.1, 0.1, 0.1), color=(0, 0, 1))],
    dt=0.5,
)
CAMERA = wm.Camera.look_at((0, -2, 1), (0, 0, 0.2), 24, 18)
render = wm.renderer(WORLD, CAMERA, channels=["depth"])


def episode():
    """The ball goes along x at a steady speed. The box is sampled below the floor, and lifted onto it."""
    speed = numpyro.sample("speed", dist.Uniform(0.1, 0.2))
    box = numpyro.sample("box", wm.NormalPose(wm.pose.make(jnp.array([0, 1, -0.01])), 1e-4, 1e-4))

    def step(scene, t):
        numpyro.sample("depth", wm.DepthNoise(render(scene).depth, sigma=1e-4))
        return scene.replace(pose=scene.pose.at[0, 0].add(speed))

    wm.rollout(
        step, WORLD.separate(WORLD.scene(jnp.stack([wm.pose.make(jnp.array([0, 0, RADIUS])), box]))), STEPS
    )


@pytest.fixture(scope="module")
def record():
    return wm.unstack(wm.simulate(episode, KEY[None]))[0]


@pytest.fixture(scope="module")
def posterior(record):
    draws = {"speed": np.float32([0.1, 0.15, 0.2]), "box": record["box"][None].repeat(3, axis=0)}
    return wm.infer(episode, {"depth": record["depth"][:3]}, lambda *_: wm.Posterior(draws), key=KEY)


def read_back(page):
    """By time and then by node, the properties that viser's player gives it."""
    packed = base64.b64decode(re.search(r'__VISER_EMBED_DATA__="([^"]*)"', page.read_text())[1])
    content = zstandard.decompress(packed[8:])
    end = 8 + int.from_bytes(content[:8], "little")
    recording, buffers = msgspec.msgpack.decode(content[8:end]), []
    for length in recording["binaryBufferLengths"]:
        start = end + -end % 8
        buffers.append(content[start : (end := start + length)])

    def plain(value):
        return (
            np.frombuffer(buffers[value["__binary_index"]], value["dtype"])
            if isinstance(value, dict)
            else value
        )

    nodes, moments = defaultdict(dict), {}
    for time, message in recording["messages"]:
        values = message.get("props") or message.get("updates") or message
        nodes[message.get("name")] |= {key: plain(value) for key, value in values.items()}
        moments[time] = {name: dict(node) for name, node in nodes.items()}
    return moments


def ball_x(moments):
    return np.array([nodes["/bodies/0 ball"]["batched_positions"][::3] for nodes in moments.values()])


def points(nodes):
    """In the world's frame."""
    (name,) = (name for name in nodes if str(name).endswith("/points"))
    camera = nodes[name.removesuffix("/points")]
    turn = Rotation.from_quat(camera["wxyz"], scalar_first=True)
    return turn.apply(nodes[name]["points"].reshape(-1, 3).copy()) + camera["position"]


def assert_points_lie_on_the_ball(nodes, x):
    found = points(nodes)
    on_ball = found[(found[:, 2] > 0.01) & (found[:, 1] < 0.5)]
    assert len(on_ball) > 8
    np.testing.assert_allclose(np.linalg.norm(on_ball - (x, 0, RADIUS), axis=1), RADIUS, atol=2e-3)


def test_a_record_moves_in_time_with_the_points_on_its_surfaces(record, tmp_path, capfd):
    moments = read_back(wm.view(WORLD, record, camera=CAMERA, path=tmp_path / "a.html"))
    assert list(moments) == [0, 0.5, 1, 1.5]
    np.testing.assert_allclose(ball_x(moments)[:, 0], record["speed"] * np.arange(STEPS), atol=1e-6)
    for t, nodes in enumerate(moments.values()):
        assert_points_lie_on_the_ball(nodes, t * record["speed"])
    assert moments[0]["/bodies/0 ball"]["opacity"] is None
    assert MARKUP not in (tmp_path / "a.html").read_text()
    assert capfd.readouterr() == ("", "")


def test_a_mounted_camera_follows_its_body_and_a_diverged_body_is_hidden(record, tmp_path):
    box = record["scene"][MARKUP] | {"position": np.array([[0, 1, 0]] * 3 + [[np.nan] * 3])}
    scenes, camera = {"scene": record["scene"] | {MARKUP: box}}, replace(CAMERA, mount="ball")
    moments = read_back(wm.view(WORLD, scenes, camera=camera, path=tmp_path / "a.html"))
    assert moments[1.5]["/cameras/0 camera"]["position"] == pytest.approx(
        (3 * record["speed"], -2, 1 + RADIUS)
    )
    assert [nodes["/bodies/1 < script><b>"]["batched_scales"][0] for nodes in moments.values()] == [
        1,
        1,
        1,
        0,
    ]


def test_a_posterior_is_replayed_through_what_it_observed(record, posterior, tmp_path):
    moments = read_back(wm.view(WORLD, posterior, path=tmp_path / "a.html"))
    np.testing.assert_allclose(ball_x(moments), np.outer(range(3), [0.1, 0.15, 0.2]), atol=1e-6)
    assert 0 < moments[0]["/bodies/0 ball"]["opacity"] < 0.5
    assert moments[0]["/bodies/1 < script><b>"]["batched_positions"][2] == pytest.approx(0.05, abs=5e-3)
    assert_points_lie_on_the_ball(moments[1], 2 * record["speed"])


def test_a_loaded_posterior_shows_its_pose_sites(posterior, tmp_path):
    posterior.save(tmp_path / "p.h5")
    loaded = wm.Posterior.load(tmp_path / "p.h5")
    (nodes,) = read_back(wm.view(WORLD, loaded, camera=CAMERA, draws=2, path=tmp_path / "a.html")).values()
    np.testing.assert_allclose(
        nodes["/bodies/1 < script><b>"]["batched_positions"], [0, 1, -0.01] * 2, atol=1e-3
    )
    assert_points_lie_on_the_ball(nodes, 0)


def test_futures_go_on_from_the_posterior(posterior, tmp_path):
    futures = wm.forecast(episode, posterior, steps=2, samples=3, key=KEY)
    moments = read_back(wm.view(WORLD, futures, path=tmp_path / "a.html"))
    np.testing.assert_allclose(np.sort(ball_x(moments)), np.outer([3, 4], [0.1, 0.15, 0.2]), atol=1e-6)


def test_it_shows_in_a_notebook_or_a_browser_and_leaves_no_server(record, monkeypatch, tmp_path):
    servers, shown, make = [], [], viser.ViserServer
    monkeypatch.setattr(viser, "ViserServer", lambda *a, **k: servers.append(make(*a, **k)) or servers[-1])
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("webbrowser.open", shown.append)
    with pytest.warns(UserWarning, match="no browser could be started"):
        page = wm.view(WORLD, record)
    assert shown == [page.as_uri()]
    assert servers[0].get_host() == "127.0.0.1"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", servers[0].get_port()))

    monkeypatch.setattr(rich.get_console(), "is_jupyter", True)
    monkeypatch.setattr("viser.infra.StateSerializer.show", lambda *_: shown.append("inline"))
    assert wm.view(WORLD, record) is None
    assert shown[1:] == ["inline"]


def test_mistakes_are_named(record, tmp_path, monkeypatch):
    other = wm.World([wm.Body.sphere("bell", 0.1), WORLD.bodies[1]])
    for world, what, options, message in [
        (record, WORLD, {}, "view takes a World first"),
        (WORLD, [record], {}, "not a list"),
        (WORLD, wm.stack([record] * 2), {}, "not a batch"),
        (WORLD, {"depth": record["depth"]}, {}, "has no 'scene'"),
        (other, record, {}, "no body named 'ball'. Did you mean 'bell'"),
        (WORLD, record, {"path": tmp_path / "a.mp4"}, "must end in .html"),
        (WORLD, wm.Posterior({"x": [1.0]}), {}, "no site of this posterior holds poses"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            wm.view(world, what, **({"path": tmp_path / "a.html"} | options))
    with pytest.warns(UserWarning, match=r"no points are shown.*\(18, 8\)"):
        wm.view(WORLD, record, camera=CAMERA.resized(8, 18), path=tmp_path / "a.html")
    monkeypatch.setitem(sys.modules, "viser", None)
    with pytest.raises(ImportError, match=r"worldmodel\[view\]"):
        wm.view(WORLD, record)


def test_a_posterior_whose_episode_has_changed_is_refused(posterior, tmp_path, monkeypatch):
    monkeypatch.setitem(episode.__globals__, "RADIUS", 0.3)
    with pytest.raises(ValueError, match="has changed since this posterior was inferred"):
        wm.view(WORLD, posterior, path=tmp_path / "a.html")
