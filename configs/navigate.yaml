# A robot crosses a rink on which six balls slide about. It sees them only through a noisy depth camera.
experiment: worldmodel_experiments.navigate:run

bodies:                      # an actuated sphere, and then any number of spheres of one size
  robot: {shape: sphere, radius: 0.1, mass: 5, friction: 0, restitution: 1, actuated: true, color: [0.13, 0.4, 0.67]}
  ball1: &ball {shape: sphere, radius: 0.12, mass: 1, friction: 0, restitution: 1, color: [0.9, 0.5, 0.2]}
  ball2: *ball
  ball3: *ball
  ball4: *ball
  ball5: *ball
  ball6: *ball

world: {dt: 0.1}
camera: {eye: [0, -2.8, 2.6], target: [0, -0.2, 0], width: 72, height: 48, fov: 36}
renderer: raster
channels: [depth]

parameters:
  episodes: 16               # on which each driver is scored
  demonstrations: 16         # other episodes of the planner, from which the policy learns
  steps: 70                  # the time limit
  particles: 64
  futures: 16
  epochs: 10
  depth_noise: 0.01          # metres
  outliers: 0.01
