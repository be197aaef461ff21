# yaml-language-server: $schema=schema.json
# Statistics only: 172 bytes for each tensor, however large. It is enough for the heat maps of
# `lightning-tap report`, and for run.first_nonfinite().
#     ActivationTap.from_yaml("configs/stats.yaml")
path: run.zarr
rules:
  - layers: "**"
    record: [output, output_grad]
    reduce: stats
    every: 10          # stats take time to compute; reduce: moments is cheaper
  - layers: self
    record: [state_dict, param_grad]
    reduce: stats
    every: 10
  - record: loss
