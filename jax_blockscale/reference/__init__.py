"""This package defines each operation in plain JAX. Kernels must match it, and it runs where no kernel does.

Start reading at quantize.py and dequantize.py, which stand on the element codes of elements.py and the portable
arithmetic of exact.py. matmul.py, routing.py and attention/ define the other operations.
"""
