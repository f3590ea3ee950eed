"""This package is the back end for Hopper (H100 and H200). Start at `backend.py`."""
