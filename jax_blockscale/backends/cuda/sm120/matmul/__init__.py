"""This package puts the block-scaled mainloop into `sm80`'s matmul kernel. It is all in `codegen.py`."""
