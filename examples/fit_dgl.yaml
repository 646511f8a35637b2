# A model written for DGL, trained as it stands. It needs: pip install 'mlpot[dgl]'
# From the repository's root: mlpot fit --config examples/fit_dgl.yaml
data:
  train: data/ethanol_train.xyz
  test: data/ethanol_test.xyz
model:
  terms:
    - function: mlpot.adapters.dgl:DGLPotential
      kind: potential
      params:
        module: examples/dgl_schnet.py:SchNet
        params: {cutoff: 5.0, width: 32, interactions: 2}
        cutoff: 5.0
        ndata: {Z: numbers}
        edata: {d: distances}
        elements: [H, C, O]
  learning_rate: 0.005
preset: none
trainer:
  max_time: "00:00:01:00" # days:hours:minutes:seconds
  default_root_dir: output
output: output/schnet.mlpot
