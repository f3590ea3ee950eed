"""This package compiles an epilogue, which is a JAX function of a matmul's accumulator, for a kernel to run.

Start reading at split.py, which traces the function (graph.py) and divides it into what runs before, inside and after
the kernel. builder.py turns the fused part into a `Program` (program.py) of the operations in operations.py.
labels.py follows the accumulator's axes through reshapes and transposes, which moves.py makes around the kernel.
functor.py writes a program as C++, evaluate.py runs it in plain JAX, and replay.py stands in for it in derivatives.
prologue.py finds the work before a matmul, and rms_norm.py turns one kind of it into steps of two programs.

An M-grouped (ragged) matmul may have rows that are in no group. rows.py, rowwise.py and masking.py keep those rows out
of the epilogue's results and derivatives.
"""
