"""Flax's sharding annotations describe a quantized kernel's logical shape, and reach each of its leaves."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding

import jax_blockscale as jbs
import jax_blockscale.nnx as qnn
from support import doc_pages, meshes
from support.cases import pairwise
from support.operands import normal
from support.oracles import oracle

pytestmark = pytest.mark.usefixtures("on_cpu")

RANDOM = nnx.initializers.normal(1.0)
UNNAMED = {nnx.PARTITION_NAME: None}  # a stacked axis that is not sharded


def whole_numbers(key, shape, dtype):
    """Initializes a kernel with integers, which do not depend on what XLA fuses them with."""
    return jax.random.randint(key, shape, -99, 99).astype(dtype)


def assert_sharded(q, sharding):
    for leaf, own in zip(jax.tree.leaves(q), jax.tree.leaves(jbs.partition_specs(q, sharding)), strict=True):
        assert leaf.sharding.is_equivalent_to(own, leaf.ndim), (leaf.sharding, own)


def sharded_linear():
    # Each shard's 24 columns are less than a tile, and so are padded on their own.
    kernel_init = nnx.with_partitioning(RANDOM, ("embed", "mlp"), sharding_rules=(("embed", "data"), ("mlp", "model")))
    return qnn.Linear(64, 96, format="nvfp4", kernel_init=kernel_init, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("wrap", [lambda make: make, nnx.jit], ids=["eager", "jit"])
def test_annotations_describe_the_logical_shape(rng, mesh, wrap):
    x = normal(rng, 8, 64)
    with jax.set_mesh(mesh):
        layer = wrap(sharded_linear)()
        y = nnx.jit(lambda layer: layer(x))(layer)
    kernel = layer.kernel.get_value()
    oracle.assert_product(y, x, kernel)
    expected = jbs.partition_specs(kernel, NamedSharding(mesh, jax.P("data", "model")))
    for shardings in (expected, nnx.get_named_sharding(nnx.state(layer), mesh)["kernel"]):
        for leaf, sharding in zip(jax.tree.leaves(kernel), jax.tree.leaves(shardings), strict=True):
            assert leaf.sharding.is_equivalent_to(sharding, leaf.ndim)


def test_an_abstract_model_has_the_real_one_s_leaves(mesh):
    _, abstract = nnx.get_abstract_model(sharded_linear, mesh)
    with jax.set_mesh(mesh):
        real = nnx.state(sharded_linear())
    assert jax.tree.structure(abstract) == jax.tree.structure(real)
    for planned, leaf in zip(jax.tree.leaves(abstract), jax.tree.leaves(real), strict=True):
        assert (planned.shape, planned.dtype) == (leaf.shape, leaf.dtype)
        assert leaf.sharding.is_equivalent_to(planned.sharding, leaf.ndim)


def test_quantize_model_keeps_a_model_sharded_by_heads(rng, mesh):
    x = normal(rng, 8, 64)
    with jax.set_mesh(mesh):
        stock = nnx.LinearGeneral(
            64, (4, 16), kernel_metadata={"out_sharding": (None, "model", None)}, rngs=nnx.Rngs(0)
        )
    layer = qnn.quantize_model(stock, "mxfp4")
    assert layer.kernel.out_sharding == (None, "model")
    with jax.set_mesh(mesh):
        y = nnx.jit(lambda layer: layer(x))(layer)
    assert y.sharding.is_equivalent_to(NamedSharding(mesh, jax.P(None, "model", None)), 3)
    oracle.assert_product(np.asarray(y).reshape(8, 64), x, layer.kernel.get_value())


# Each kind of layer has a constructor, and the name of the weight to check.
SHARDED_LAYERS = {
    "linear": (functools.partial(qnn.Linear, 64, 96, kernel_metadata={"out_sharding": (None, "model")}), "kernel"),
    "experts": (functools.partial(qnn.Experts, 4, 64, 32, kernel_metadata={"out_sharding": ("model",)}), "gate_up"),
}
STACKING = {"vmap": nnx.vmap, "scan": functools.partial(nnx.scan, in_axes=0, out_axes=0)}


@pytest.mark.slow
@pairwise(axes=["auto", "explicit"], kind=SHARDED_LAYERS, transform=STACKING)
def test_a_stack_is_sharded_as_flax_s(axes, kind, transform):
    (make, name), stacked = SHARDED_LAYERS[kind], STACKING[transform]

    def stack(format):
        layer = stacked(
            lambda key: make(format=format, kernel_init=whole_numbers, rngs=nnx.Rngs(key)),
            transform_metadata=UNNAMED,
        )
        return getattr(layer(jax.random.split(jax.random.key(0), 2)), name)

    with jax.set_mesh(meshes.make(axes)):
        plain, quantized = stack(None), stack("nvfp4")
    assert "model" in plain.sharding.spec[1:]
    assert_sharded(quantized.get_value(), plain.sharding)
    oracle.assert_same_bytes(quantized.get_value(), jbs.quantize(np.asarray(plain[...]), "nvfp4", axis=-2))


@pytest.mark.slow
@pytest.mark.parametrize("metadata", [UNNAMED, {}], ids=["annotated", "not annotated"])
def test_stacked_projections_are_sharded_by_heads(mesh, metadata):
    def stack(layer, **options):
        options |= {
            "kernel_metadata": {"out_sharding": (None, "model", None)},
            "out_kernel_metadata": {"out_sharding": (None,)},
        }
        make = nnx.vmap(lambda key: layer(4, 64, rngs=nnx.Rngs(key), **options), transform_metadata=metadata)
        return make(jax.random.split(jax.random.key(0), 3))

    with jax.set_mesh(mesh):
        made = stack(qnn.MultiHeadAttention, format="mxfp4")
        converted = qnn.quantize_model(stack(nnx.MultiHeadAttention), "mxfp4", filter=nnx.PathContains("query"))
    for layer in made, converted:
        assert_sharded(layer.query.kernel.get_value(), NamedSharding(mesh, jax.P(None, None, "model")))


def test_a_kernel_folds_and_unfolds_with_two_axes_sharded(mesh):
    metadata = {"out_sharding": ("data", None, "model", None)}
    with jax.set_mesh(mesh):
        stock = nnx.LinearGeneral((2, 32), (4, 2), axis=(-2, -1), kernel_metadata=metadata, rngs=nnx.Rngs(0))
        values = qnn.quantize_model(stock, "mxfp4").kernel[...]
    expected = jbs.quantize(np.asarray(stock.kernel[...]).reshape(64, 8), "mxfp4", axis=0, scale_rule="mse")
    np.testing.assert_array_equal(values, oracle.values(expected).reshape(2, 32, 4, 2))


def test_an_abstract_stack_keeps_the_shardings_of_its_types():
    with jax.set_mesh(mesh := meshes.make("explicit")):
        stack = nnx.eval_shape(lambda: nnx.vmap(lambda _: sharded_linear())(jnp.arange(2)))
    assert_sharded(stack.kernel.get_value(), NamedSharding(mesh.abstract_mesh, jax.P(None, "data", "model")))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")  # its own uses of jax
def test_orbax_restores_onto_another_mesh(rng, mesh, tmp_path):
    import orbax.checkpoint as ocp  # slow to import

    def make():
        head = nnx.LinearGeneral(96, (4, 8), kernel_metadata={"out_sharding": (None, "model")}, rngs=nnx.Rngs(0))
        return qnn.quantize_model(nnx.Sequential(sharded_linear(), head), "mxfp4")

    other = jax.make_mesh((1, 2), mesh.axis_names, mesh.axis_types, devices=jax.devices("cpu")[4:6])
    with jax.set_mesh(mesh):
        saved = make()
    steps = {"jbs": jbs, "nnx": nnx, "qnn": qnn}
    exec(next(code for code in doc_pages.examples("docs/guide/flax.md") if "def restore" in code), steps)
    with ocp.StandardCheckpointer() as checkpointer:
        steps["save"](checkpointer, tmp_path / "model", saved)
        checkpointer.wait_until_finished()
        model = steps["restore"](checkpointer, tmp_path / "model", make, other)

    assert jax.tree.structure(nnx.state(model)) == jax.tree.structure(nnx.get_abstract_model(make, other)[1])
    for layer, old, spec in zip(model.layers, saved.layers, [("data", "model"), (None, "model")], strict=True):
        assert_sharded(layer.kernel.get_value(), NamedSharding(other, jax.P(*spec)))
        oracle.assert_same_bytes(layer.kernel.get_value(), old.kernel.get_value())
    x = normal(rng, 8, 64)
    with jax.set_mesh(other):
        y = nnx.jit(lambda layer: layer(x))(model.layers[0])
    oracle.assert_product(y, x, saved.layers[0].kernel.get_value())
