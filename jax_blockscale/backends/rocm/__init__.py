"""This package is the back end for AMD's gfx950 (CDNA4), which compiles with hipRTC. Start at `backend.py`."""
