# yaml-language-server: $schema=schema.json
# Finds where two trainings diverge. Record a few steps of each, with the same seed and batches:
#     ActivationTap.from_yaml("configs/compare.yaml", path="before.zarr")
# Then run `lightning-tap diff before.zarr after.zarr`.
path: run.zarr
rules:
  - layers: "**"
    record: [input, output, output_grad]   # the inputs show a bug that lies between two layers
    reduce: fingerprint                    # 244 bytes for each sample
    # mask: attention_mask                 # for padded batches: the path of their mask
  - layers: self
    record: [state_dict, param_grad]
    reduce: fingerprint
  - record: [batch, loss]
