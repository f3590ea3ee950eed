"""This package runs a model that was written for plain arrays on packed weights, by tracing it.

Both entry points trace the model with plain arrays in the place of quantized ones (tracing.py), and then follow each
weight through the jaxpr. equations.py reads JAX's equations for both.

    quantize_params.py   quantizes the leaves that uses.py finds to be weights
    intercept.py         has interpreter.py run the jaxpr again, with a `Weight` (weight.py) for each such array
    calibration/         rounds the quantized weights again, by what the model does with sample inputs

The interpreter's rules see it as a `Context` (context.py). moves.py keeps a weight packed through transposes, slices
and lookups. products.py multiplies by it, with the equations that epilogues.py chooses fused, and operations.py hands
it to this package's own primitives. calls.py enters `scan` and its like, and derivatives.py custom derivatives.
"""
