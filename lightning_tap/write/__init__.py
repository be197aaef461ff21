"""From tensors to files. Data arrives by step, and a background thread sorts it into streams.

    hook ─▶ slab ─▶ packer ─▶ encoder ─▶ shard file ─▶ commit
    training        one thread  workers                one thread

`sink` and `slabs` are training's side, and `segments` is what it hands over. A GPU's slabs first
pass through `download`. `packer` cuts the records into the chunks of each `part`, or holds them in
the flight recorder's `window`. Statistics become `cells` of a `table` instead. `commit` shows it
all to readers, and `writer` starts and ends the threads.
"""
