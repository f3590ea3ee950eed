"""This package plans the flash attention kernel for Hopper. It is all in `flash.py`."""
