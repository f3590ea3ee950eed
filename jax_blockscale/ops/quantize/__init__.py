"""This package converts arrays: between plain and quantized in `api.py`, between packed and prepared in `prepare.py`.

`lowering.py` runs those conversions on a back end, for their own primitives and for other operations.
"""
