data:
  train: copper.xyz
  batch_size: 2
  validation_fraction: 0.2
model:
  compile: false
  cutoff: 4.0
  terms:
    - function: force_field.py:morse
      kind: pair
      cutoff: 4.5
      shift: true
      params: {depth: 0.2}
      trainable: [depth]
trainer:
  accelerator: cpu
  max_steps: 10
  enable_progress_bar: false
