# Follow bodies through a depth video, and infer their friction and restitution.
experiment: worldmodel_experiments.track:run

bodies:
  crate: {shape: box, size: [0.2, 0.2, 0.2], mass: 1.0}
  brick: {shape: box, size: [0.3, 0.15, 0.1], mass: 1.0}

world: {dt: 0.04}  # the time between frames
camera: {eye: [0, -1.6, 1.1], target: [0, 0, 0.1], width: 96, height: 96, fov: 45}
method: {name: SMC, particles: 128, moves: 10, lag: 2, retries: 0}

data:
  bop: null     # a BOP video, whose targets are then followed. It needs none of the other keys.
  depth: null   # a folder of PNGs, or an NPY file. Without it, a video is simulated.
  scale: null   # 0.001 for millimetres
  camera: null  # the recording's intrinsics

parameters:
  starts: {crate: [-0.35, 0, 0.1], brick: [0.35, 0, 0.05]}  # good to about 10 cm and 30°
  frames: 25
  noise: 0.005  # of a simulated video
