"""This package has `ragged_paged_attention`, a server's step over a pool of pages.

Start at `api.py`, which checks the arguments, with `ranges.py` for the indices that are known while tracing.
`primitive.py` shards the step and lowers it to a back end's kernels. Without those, `store.py` stores the tokens and
`tiles.py` attends. The rules for indices that are out of range are in `problems/ragged_step.py`.
"""
