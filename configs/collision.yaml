# Watch the first depth frames, and give the probability that two bodies will touch.
# For the full evaluation: --set parameters.episodes=1000
experiment: worldmodel_experiments.collision:run

bodies:               # two boxes or spheres, thrown on paths that cross
  crate: {shape: box, size: [0.2, 0.2, 0.2]}
  ball: {shape: sphere, radius: 0.1}

world: {dt: 0.05}
camera: {eye: [0.5, -1.1, 1.4], target: [-0.1, -0.2, 0], width: 24, height: 24, fov: 45}
renderer: raster
channels: [depth]

method: {name: SMC, particles: 64, moves: 10}

parameters:
  episodes: 24
  watch: 3            # frames that are seen
  horizon: 21         # frames that are forecast
  futures: 64
  depth_noise: 0.1    # metres
