# Infer a mechanism's physical values from logs of its joints, then predict other logs.
# To use your own: --set data.model=robot.urdf --set data.train=train.csv --set data.test=test.csv
experiment: worldmodel_experiments.identify:run

method: {name: Laplace, robust: true, iterations: 24}

data:
  model: models/crane.xml
  train: null     # CSV with the columns segment, t, each joint, and optionally JOINT_rate and each actuator
  test: null      # if left out, the last quarter of each segment of train is held out

parameters:
  fields: [mass, center_of_mass, inertia, joint_damping, joint_friction, armature]    # and gain, if it is unsure
  window: 1.0     # seconds for which the model is simulated from one start
  seconds: 60     # over the number of joints, is how much of the logs is fitted
