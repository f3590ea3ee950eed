"""This package has the parts of GPU attention that do not depend on the vendor.

Start at `codegen.py`, which turns an attention call into C++ objects. `append.py` writes the KV cache's append kernel.
"""
