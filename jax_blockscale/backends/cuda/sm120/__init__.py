"""This package is the back end for RTX 50 cards, which adds one mainloop to `sm80`. Start at `backend.py`."""
