# Bodies fall onto a table, while a network watches through a depth camera and pushes the robot.
# To use a mesh of your own: --set bodies.mug.path=my.obj --set bodies.mug.scale=0.001
episode: worldmodel_experiments.tabletop:episode

bodies:
  crate: {shape: box, size: [0.2, 0.2, 0.2], mass: 1.0}
  mug: {shape: mesh, path: meshes/mug.ply}
  robot: {shape: sphere, radius: 0.1, mass: 1.0, actuated: true}

world: {dt: 0.04, physics: impulse}
camera: {eye: [0, -1.6, 1.1], target: [0, 0, 0.1], width: 64, height: 64, fov: 45}
renderer: raster
channels: [depth, rgb]

parameters:
  steps: 20
  low: [-0.5, -0.5, 0.2]    # the corners of the box in which bodies start
  high: [0.5, 0.5, 0.5]
  friction: [0.1, 0.9]      # one value for each episode, from this range
  depth_noise: 0.01         # metres
  action_noise: 0.1         # newtons
