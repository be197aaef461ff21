# yaml-language-server: $schema=schema.json
# Keeps what it takes to get any tensor of any step afterwards, with run.rerun.
#     ActivationTap.from_yaml("configs/snapshots.yaml")
path: run.zarr
snapshot_every: 200    # a rerun first trains up to this many updates to reach the steps you ask for
parameters: all        # trainable leaves frozen weights out of the snapshots, as for LoRA
rules:                 # optional: statistics of every layer show which steps are worth a rerun
  - layers: "**"
    record: [output, output_grad]
    reduce: moments
    every: 10
