# A network on ethanol, which feels the solvent's charges, plus a NumPy force field for all the rest.
# From the repository's root:
#   python examples/ml_mm/make_data.py
#   mlpot fit --config examples/ml_mm/fit.yaml
data:
  train: output/solvated_train.xyz
  test: output/solvated_test.xyz
model:
  terms:
    - function: examples/ml_mm/force_field.py:between_molecules
      kind: structure
    - function: examples/ml_mm/force_field.py:solvent
      kind: potential
  region_tags: 1
  electrostatic_cutoff: 12.0
preset: fast
trainer:
  max_steps: 1000
  default_root_dir: output
output: output/solvated.mlpot
