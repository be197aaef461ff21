# yaml-language-server: $schema=schema.json
# Finds the samples and the layers behind a loss spike: train, then run `lightning-tap explain run.zarr`.
# Gradient norms mostly follow a text's length, so also call tap.save("sample_loss", losses).
#     ActivationTap.from_yaml("configs/spikes.yaml")
path: run.zarr
sample_id: idx         # the path in the batch that holds each sample's id: a key, or 2 in a tuple
rules:
  - layers: "**"
    record: [output, output_grad]
    reduce: moments    # add log: true to watch these in TensorBoard or W&B
    # mask: attention_mask   # for padded batches: the path of their mask
  - layers: "**"       # "type:LayerNorm" costs far less, and often ranks the samples as well
    record: sample_grad_norm
  - record: batch      # written only around a trigger, which it takes a window to notice
    window:
      before: 2
      after: 0
      spike: 5         # half the default, for one bad sample in a batch; noise may trigger it too
      max_dumps: 20
  - record: loss
