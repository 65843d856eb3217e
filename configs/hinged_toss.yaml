# Infer the physics of hinged links from tracked tosses, then predict how other tosses land.
# To use recordings: --set data.model=object.urdf --set data.train=train.csv --set data.test=test.csv
experiment: worldmodel_experiments.hinged_toss:run

world: {dt: 0.01}
camera: {eye: [0, -0.6, 0.4], target: [0, 0, 0.04], width: 160, height: 120, fov: 40}

method: {name: Laplace, difference: 0.2, iterations: 5}

data:
  model: models/hinged_blocks.xml
  train: null     # CSV with the columns toss, t, x, y, z, qw, qx, qy, qz, hinge
  test: null      # if left out, every fourth toss of train is held out

parameters:
  tosses: 40      # simulated, if there is no data
  ensemble: 64    # landings behind each prediction
  impact: 0.002   # the contacts' time constant, in seconds. MuJoCo's own is 0.02, which is like foam.
