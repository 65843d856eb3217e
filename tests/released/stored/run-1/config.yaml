# As it was run, with every default filled in. `worldmodel run` takes this file.
format_version: 1
experiment: stored_examples:weigh
seed: 0
bodies: {}
world: {dt: 0.04, floor: true, physics: impulse, gravity: 9.81}
camera:
  width: 64
  height: 64
  near: 0.01
  far: 100.0
  eye: [0.0, -1.6, 1.1]
  target: [0.0, 0.0, 0.1]
  fov: 45.0
renderer: raster
renderer_options: {}
channels: [depth, segmentation]
parameters: {}
method: {name: SMC, particles: 512, moves: 30, lag: null}
# SHA-256 of "stored_examples.py": 1d0cd259f49028743b10b3f3e7ba2fe6c3142cff096e733870c2669e6725ea62
