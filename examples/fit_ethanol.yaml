# A trainable Morse term in plain NumPy, plus a network that learns what it misses.
# From the repository's root: mlpot fit --config examples/fit_ethanol.yaml
data:
  train: data/ethanol_train.xyz
  test: data/ethanol_test.xyz
model:
  terms:
    - function: mlpot.calculators.morse:smooth_pair_energy
      kind: pair
      cutoff: 3.0
      params: {depth: 0.5, stiffness: 2.0, distance: 1.1, end: 3.0}
      trainable: [depth, stiffness, distance]
preset: fast
trainer:
  max_time: "00:00:01:00" # days:hours:minutes:seconds
  default_root_dir: output
output: output/ethanol.mlpot
