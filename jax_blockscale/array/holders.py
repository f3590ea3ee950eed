"""This module defines the marker by which `intercept` knows the holders of quantized arrays that need no help."""


class UsesQuantized:
    """`UsesQuantized` marks a pytree class, such as `QuantizedParam`, whose users are written for quantized arrays.

    `intercept` hands those arrays over as they are. Unlike with `OwnsArrays`, `prepare` and `dequantize` reach them.
    """

    __slots__ = ()
