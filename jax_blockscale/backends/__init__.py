"""This package holds the back ends, each of which plans and emits the kernels for one kind of hardware.

Start at `interface.py`, which defines what the operations ask of a back end. `registry.py` chooses one. `cpu/`, `cuda/`
and `rocm/` implement them, and `gpu/` has what the last two share.
"""
