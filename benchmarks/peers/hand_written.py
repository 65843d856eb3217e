"""The `episode` and `slide` workloads with numpyro, brax and pyrender glued together by hand."""

import os
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import trimesh
from brax.io import mjcf
from brax.mjx import pipeline
from episode import BOXES, DT, EYE, FOV, RADIUS, SIZE, STEPS, TARGET, policy, sample_force, sample_poses
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from scipy.spatial.transform import Rotation

TIMESTEP, BATCH = 0.004, 64


def make_system():
    shapes = [f'type="box" size="{x / 2} {y / 2} {z / 2}"' for x, y, z in BOXES] + [f'size="{RADIUS}"']
    bodies = "".join(f'<body><freejoint/><geom {shape} mass="1"/></body>' for shape in shapes)
    return mjcf.loads(f"""
        <mujoco>
          <option timestep="{TIMESTEP}" iterations="4" ls_iterations="8"/>
          <default><geom friction="0.5"/></default>
          <worldbody><geom type="plane" size="0 0 1"/>{bodies}</worldbody>
        </mujoco>""")


def make_drawer(shapes):
    """Call this, and the function that it returns, on one thread."""
    os.environ["PYOPENGL_PLATFORM"] = "egl"
    np.infty = np.inf  # noqa: NPY201  (pyrender still uses the name)
    import pyrender

    scene = pyrender.Scene()
    nodes = [scene.add(pyrender.Mesh.from_trimesh(shape)) for shape in shapes]
    scene.add(pyrender.Mesh.from_trimesh(trimesh.creation.box(bounds=[(-100, -100, -1), (100, 100, 0)])))
    back = trimesh.unitize(np.subtract(EYE, TARGET))
    right = trimesh.unitize(np.cross((0, 0, 1), back))
    placement = np.vstack([np.column_stack([right, np.cross(back, right), back, EYE]), (0, 0, 0, 1)])
    scene.add(pyrender.PerspectiveCamera(np.radians(FOV), znear=0.01, zfar=100), pose=placement)
    renderer = pyrender.OffscreenRenderer(SIZE, SIZE)

    def draw(poses):
        frames = []
        for frame in poses.reshape(-1, len(nodes), 7):
            matrices = np.tile(np.eye(4), (len(nodes), 1, 1))
            matrices[:, :3, :3] = Rotation.from_quat(frame[:, 3:], scalar_first=True).as_matrix()
            matrices[:, :3, 3] = frame[:, :3]
            for node, matrix in zip(nodes, matrices, strict=True):
                scene.set_pose(node, matrix)
            frames.append(renderer.render(scene, pyrender.RenderFlags.DEPTH_ONLY))
        return np.reshape(frames, (*poses.shape[:-2], SIZE, SIZE))

    return draw


def make_renderer(shapes):
    gl_thread = ThreadPoolExecutor(1)
    draw = gl_thread.submit(make_drawer, shapes).result()
    return lambda poses: gl_thread.submit(draw, np.array(poses)).result()


def call_back(render, poses):
    image = jax.ShapeDtypeStruct((SIZE, SIZE), jnp.float32)
    return jax.pure_callback(render, image, poses, vmap_method="expand_dims")


def slide():
    """On the cheapest stock setting that slides correctly."""
    from inference_models import FRICTION, SPEED, START, noisy, sliding

    system = mjcf.loads("""
        <mujoco>
          <option timestep="0.002" cone="elliptic" iterations="8" ls_iterations="8"/>
          <worldbody>
            <geom type="plane" size="0 0 1"/><body><freejoint/><geom type="box" size=".1 .1 .1"/></body>
          </worldbody>
        </mujoco>""")
    render = make_renderer([trimesh.creation.box(BOXES[0])])

    def step(state, friction):
        friction = jnp.clip(friction, *FRICTION)  # a move beyond the prior is rejected, but must not give NaN
        rough = system.replace(geom_friction=system.geom_friction.at[:, 0].set(friction))
        end = jax.lax.fori_loop(
            0, 20, lambda _, s: pipeline.step(rough, s, jnp.zeros(0)), pipeline.init(rough, *state)
        )
        return end.q, end.qd

    return sliding(
        lambda _, speed: (jnp.array(START), jnp.clip(speed, *SPEED) * jnp.eye(6)[0]),
        lambda state: noisy(call_back(render, state[0][None])),
        step,
    )


def build(batched):
    """A function from keys to a list of dicts, and one from a dict to the bodies' paths."""
    system, (network, weights) = make_system(), policy()
    render = make_renderer([*map(trimesh.creation.box, BOXES), trimesh.creation.icosphere(3, RADIUS)])

    def start():
        return pipeline.init(system, sample_poses().ravel(), jnp.zeros(18))

    def advance(state, depth, weights):
        action = sample_force(network, weights, depth)
        state = state.replace(xfrc_applied=state.xfrc_applied.at[3, :3].set(action))
        substeps = round(DT / TIMESTEP)
        return jax.lax.fori_loop(
            0, substeps, lambda _, s: pipeline.step(system, s, jnp.zeros(0)), state
        ), action

    def episode(weights):
        def step(state, _):
            poses = state.q.reshape(3, 7)
            depth = call_back(render, poses)
            state, action = advance(state, depth, weights)
            return state, {"poses": poses, "depth": depth, "action": action}

        return scan(step, start(), None, length=STEPS)[1]

    batch = jax.jit(jax.vmap(lambda key, weights: handlers.seed(episode, key)(weights), (0, None)))

    def in_batches(keys):
        batches = [jax.device_get(batch(keys[i : i + BATCH], weights)) for i in range(0, len(keys), BATCH)]
        return [{name: leaf[i] for name, leaf in found.items()} for found in batches for i in range(BATCH)]

    jitted_start = jax.jit(lambda key: handlers.seed(start, key)())
    jitted_step = jax.jit(lambda key, t, *args: handlers.seed(advance, jax.random.fold_in(key, t))(*args))

    def one_episode(key):
        state, rows = jitted_start(key), []
        for t in range(STEPS):
            poses = np.asarray(state.q).reshape(3, 7)
            depth = render(poses)
            state, action = jitted_step(key, t, state, depth, weights)
            rows.append({"poses": poses, "depth": depth, "action": action})
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}

    simulate = in_batches if batched else lambda keys: [one_episode(key) for key in keys]
    return simulate, lambda record: record["poses"][..., :3].swapaxes(0, 1)
