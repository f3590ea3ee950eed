"""This package plans the flash attention kernel for Ampere, which later GPUs can run too. It is all in `flash.py`."""
