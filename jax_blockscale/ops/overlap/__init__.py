"""This package holds `overlap`, which makes one custom call of a run of operations.

`api.py` binds the primitive. Its lowering flattens the function (`region.py`), lets each operation take in the work
before it (`fusers.py`), and joins their calls (`schedule.py`).
"""
