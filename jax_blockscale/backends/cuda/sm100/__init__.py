"""This package is the back end for the B200, whose tensor cores apply block scales. Start at `backend.py`."""
