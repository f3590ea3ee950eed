"""This package rounds a model's weights again, so that its products on sample inputs stay near the original's.

api.py runs the model on all batches, and stops them together at each product by a weight. There it gathers the moments
of the inputs (moments.py), rounds the weight (gptq.py), and goes on with the result.

    replay.py    runs a jaxpr eagerly, on the quantized weights and on the originals side by side
    runs.py      keeps the runs of several batches in step; shards.py has one for each shard of a `shard_map`
    parts.py     follows a weight through transposes and slices
    inputs.py    tells which inputs a product gives to which of its weight's rows
    rows.py      holds a weight's codes and its original values on the host

Each row of a weight, one output channel, is rounded on its own. So stacks of layers and of experts need no rule of
their own: a product reads some rows of a leaf, and those rows are calibrated.
"""
