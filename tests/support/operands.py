"""Makes the operands that tests multiply: random ones, and abstract ones for tests that only plan or compile."""

import functools

import jax
import jax.numpy as jnp

import jax_blockscale as jbs
from support.oracles import oracle


def host_normal(rng, *shape, dtype=jnp.float32):
    """Returns normal random values as a NumPy array, which is on no device yet."""
    return rng.standard_normal(shape).astype(dtype)


def normal(rng, *shape, dtype=jnp.bfloat16, format=None):
    """Returns normal random values on the default device, quantized along the last axis if there is a `format`."""
    x = jnp.asarray(host_normal(rng, *shape, dtype=dtype))
    return x if format is None else jbs.quantize(x, format)


def random_weight(rng, format, *shape):
    """Returns a packed `[..., K, N]` weight of random codes and scales, blocked along K."""
    return oracle.random_quantized(rng, format, shape, axis=-2)


def random_operands(rng, x_format, w_format, x_shape, w_shape):
    """Returns activations and a packed weight. The activations are bfloat16 where `x_format` is None."""
    x = normal(rng, *x_shape) if x_format is None else oracle.random_quantized(rng, x_format, x_shape)
    return x, random_weight(rng, w_format, *w_shape)


def abstract(*shape, dtype=jnp.bfloat16, format=None, axis=-1):
    """Returns the type of an array, quantized along `axis` if there is a `format`."""
    plain = jax.ShapeDtypeStruct(shape, dtype)
    return plain if format is None else jax.eval_shape(lambda x: jbs.quantize(x, format, axis=axis), plain)


@functools.cache
def abstract_weight(format, *shape, target=None, input_format=None):
    """Returns the type of a `[..., K, N]` weight: prepared for the back end `target`, or packed without one."""
    packed = abstract(*shape, format=format, axis=-2)
    prepare = functools.partial(jbs.prepare, target=target, input_format=input_format)
    return packed if target is None else jax.eval_shape(prepare, packed)
