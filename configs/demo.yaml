# tabletop, with colour images that are fit to train on. `make demo` runs it.
episode: worldmodel_experiments.tabletop:episode

bodies:
  crate: {shape: box, size: [0.2, 0.2, 0.2], mass: 1.0, color: [0.2, 0.45, 0.85]}
  mug: {shape: mesh, path: meshes/mug.ply}
  robot: {shape: sphere, radius: 0.1, mass: 1.0, actuated: true}

camera: {eye: [0, -1.3, 0.85], target: [0, 0, 0.17], far: 4.2}  # the floor ends there, and the background begins
renderer_options: {antialias: 3, shadows: true}  # 3 × 3 samples in each pixel of colour
channels: [depth, rgb]

parameters:
  low: [-0.3, -0.25, 0.2]
  high: [0.3, 0.35, 0.5]
  appearance: random  # each episode has its own light, floor and background
