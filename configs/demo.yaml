# tabletop, with colour images that are fit to train on. `make demo` runs it.
episode: worldmodel_experiments.tabletop:episode

bodies:
  crate: {shape: box, size: [0.2, 0.2, 0.2], mass: 1.0}
  mug: {shape: mesh, path: meshes/mug.ply}
  robot: {shape: sphere, radius: 0.1, mass: 1.0, actuated: true}

camera: {eye: [0, -1.65, 0.75], target: [0, 0, 0.22]}
renderer_options: {antialias: 3, shadows: true}  # 3 × 3 samples in each pixel of colour
channels: [depth, rgb]

parameters:
  appearance: random  # each episode has its own light, floor and background
