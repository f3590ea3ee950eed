"""This package runs an operation on each device's shards, so that JAX gathers no more operands than it must.

An operation gives its arrays' axes logical names (`axes.py`, where to start). From the operands' shardings, `shards.py`
chooses the mesh axes that shard each name, and `lowering.py` runs the operation on those shards. `types.py` reads and
sets the shardings in arrays' types.
"""
