# Follow bodies through a depth video, and infer their friction and restitution.
experiment: worldmodel_experiments.track:run

bodies:  # the filter steps with the friction given here, so it is best to guess low
  crate: {shape: box, size: [0.2, 0.2, 0.2], mass: 1.0, friction: 0.2, restitution: 0.4}
  brick: {shape: box, size: [0.3, 0.15, 0.1], mass: 1.0, friction: 0.2, restitution: 0.4}

world: {dt: 0.04}  # the time between frames
camera: {eye: [0, -1.6, 1.1], target: [0, 0, 0.1], width: 64, height: 64, fov: 45}
channels: [depth]
method: {name: SMC, particles: 64, moves: 6, lag: 1}

data:
  depth: null   # a folder of PNGs, or an NPY file. Without it, a video is simulated.
  scale: null   # 0.001 for millimetres
  camera: null  # the recording's intrinsics

parameters:
  starts: {crate: [-0.35, 0, 0.1], brick: [0.35, 0, 0.05]}  # good to about 10 cm and 30°
  frames: 25
  noise: 0.005
