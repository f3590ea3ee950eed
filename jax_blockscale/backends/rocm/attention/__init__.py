"""This package plans the flash attention kernel for gfx950. It is all in `flash.py`."""
