"""Time another library's renderer on a scene that benchmarks/rendering.py saved: depth only, built once.

    python render_peer.py {pyrender,mujoco,warp} SCENE.npz RESULT.npz

It imports nothing of worldmodel, because MuJoCo's renderers need an environment of their own.
"""

import json
import os
import sys
import time

import numpy as np

os.environ.update(PYOPENGL_PLATFORM="egl", MUJOCO_GL="egl")

NEAR, FAR = 0.01, 100.0


def pyrender_loop(scene):
    import pyrender
    import trimesh
    from scipy.spatial.transform import Rotation

    def mesh(index, kind, size):
        if kind == "box":
            return trimesh.creation.box(2 * np.array(size))
        if kind == "sphere":
            return trimesh.creation.icosphere(radius=size[0])
        if kind == "capsule":
            return trimesh.creation.capsule(2 * size[1], size[0], count=(16, 16))
        return trimesh.Trimesh(scene[f"vertices{index}"], scene[f"faces{index}"])

    poses, (height, width) = scene["poses"], scene["size"]
    matrices = np.tile(np.eye(4), (*poses.shape[:2], 1, 1))
    matrices[..., :3, 3] = poses[..., :3]
    turns = Rotation.from_quat(poses[..., 3:].reshape(-1, 4), scalar_first=True).as_matrix()
    matrices[..., :3, :3] = turns.reshape(*poses.shape[:2], 3, 3)

    graph = pyrender.Scene()
    graph.add(pyrender.PerspectiveCamera(np.radians(45), NEAR, FAR, width / height), pose=scene["camera"])
    floor = trimesh.Trimesh([(-20, -20, 0), (20, -20, 0), (20, 20, 0), (-20, 20, 0)], [(0, 1, 2), (0, 2, 3)])
    graph.add(pyrender.Mesh.from_trimesh(floor))
    nodes = [graph.add(pyrender.Mesh.from_trimesh(mesh(i, *shape))) for i, shape in enumerate(shapes(scene))]
    renderer = pyrender.OffscreenRenderer(width, height)

    def render(out):
        for frame in range(len(out)):
            for node, matrix in zip(nodes, matrices[frame], strict=True):
                graph.set_pose(node, matrix)
            out[frame] = renderer.render(graph, pyrender.RenderFlags.DEPTH_ONLY)

    return render


def mujoco_renderer(scene):
    import mujoco

    model = mujoco_model(scene)
    data, renderer = mujoco.MjData(model), mujoco.Renderer(model, *scene["size"])
    renderer.enable_depth_rendering()
    for flag in ("SHADOW", "REFLECTION", "SKYBOX", "HAZE"):
        renderer.scene.flags[getattr(mujoco.mjtRndFlag, f"mjRND_{flag}")] = False
    poses = scene["poses"]

    def render(out):
        for frame in range(len(out)):
            data.qpos[:] = poses[frame].ravel()
            mujoco.mj_kinematics(model, data)
            mujoco.mj_camlight(model, data)
            renderer.update_scene(data, camera=0)
            out[frame] = renderer.render()

    return render


def mujoco_warp(scene):
    import mujoco
    import mujoco_warp as mjw
    import warp

    host_model, poses, (height, width) = mujoco_model(scene), scene["poses"], scene["size"].tolist()
    model = mjw.put_model(host_model)
    data = mjw.put_data(host_model, mujoco.MjData(host_model), nworld=len(poses))
    context = mjw.create_render_context(
        host_model,
        len(poses),
        cam_res=(width, height),
        render_rgb=False,
        render_depth=True,
        use_textures=False,
    )

    def render(out):
        warp.copy(data.qpos, warp.array(poses.reshape(len(poses), -1), dtype=float))
        mjw.kinematics(model, data)
        mjw.com_pos(model, data)
        mjw.camlight(model, data)
        mjw.refit_bvh(model, data, context)
        mjw.render(model, data, context)
        out[:] = context.depth_data.numpy().reshape(-1, height, width)[: len(out)]

    return render


def mujoco_model(scene):
    import mujoco

    def numbers(values):
        return " ".join(map(str, np.ravel(values)))

    assets, bodies = "", ""
    for index, (kind, size) in enumerate(shapes(scene)):
        if kind == "mesh":
            vertices, faces = numbers(scene[f"vertices{index}"]), numbers(scene[f"faces{index}"])
            assets += f'<mesh name="m{index}" vertex="{vertices}" face="{faces}"/>'
        extent = f'mesh="m{index}"' if kind == "mesh" else f'size="{numbers(size)}"'
        bodies += f'<body><freejoint/><geom type="{kind}" {extent} contype="0" conaffinity="0"/></body>'
    camera, (height, width) = scene["camera"], scene["size"]
    return mujoco.MjModel.from_xml_string(f"""
        <mujoco>
          <statistic extent="1"/>
          <visual>
            <global offwidth="{width}" offheight="{height}"/>
            <quality offsamples="0" shadowsize="0"/>
            <map znear="{NEAR}" zfar="{FAR}"/>
          </visual>
          <asset>{assets}</asset>
          <worldbody>
            <camera pos="{numbers(camera[:3, 3])}" xyaxes="{numbers(camera[:3, :2].T)}" fovy="45"/>
            <geom type="plane" size="20 20 20" contype="0" conaffinity="0"/>
            {bodies}
          </worldbody>
        </mujoco>""")


def shapes(scene):
    return json.loads(str(scene["shapes"]))


def main(peer, scene_path, result_path):
    scene = dict(np.load(scene_path))
    render = {"pyrender": pyrender_loop, "mujoco": mujoco_renderer, "warp": mujoco_warp}[peer](scene)
    depth = np.zeros((len(scene["poses"]), *scene["size"]), np.float32)
    render(depth[:8])
    times = []
    while sum(times) < 1.0:
        start = time.perf_counter()
        render(depth)
        times.append(time.perf_counter() - start)
    np.savez(result_path, seconds=np.median(times), depth=depth[:16])


if __name__ == "__main__":
    main(*sys.argv[1:])
