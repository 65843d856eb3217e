# Infer a cube's physics from tracked tosses, then predict how other tosses land.
# To use recordings: --set data.train=train.csv --set data.test=test.csv
experiment: worldmodel_experiments.cube_toss:run

bodies:
  # The size sets each toss's start frame and the unit of the position error. It is that of the ContactNets cube.
  # The other values only make the simulated tosses: inference never sees them.
  cube:
    shape: box
    size: [0.1048, 0.1048, 0.1048]
    friction: 0.3
    restitution: 0.35
    center_of_mass: [0.004, -0.003, 0]

world: {dt: 0.01}
camera: {eye: [0, -0.6, 0.4], target: [0, 0, 0.04], width: 160, height: 120, fov: 40}
renderer: raster
channels: [rgb]

method: {name: SMC, particles: 64, moves: 6}

data:
  train: null     # CSV with the columns toss, t, x, y, z, qw, qx, qy, qz
  test: null      # if left out, every fourth toss of train is held out

parameters:
  tosses: 40      # simulated, if there is no data
  ensemble: 64    # landings behind each prediction
