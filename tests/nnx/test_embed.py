"""`quantize_model` converts an `Embed` that its filter takes, and keeps a head tied to it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_blockscale as jbs
import jax_blockscale.nnx as qnn
from jax_blockscale.array import storage
from support import meshes
from support.operands import normal
from support.oracles import oracle

pytestmark = pytest.mark.usefixtures("on_cpu")

SLOW = pytest.mark.slow
TOKENS = np.array([[0, 31, -1], [5, 5, 7]])


def exact_in_mxfp4(key, shape, dtype):
    return jax.random.choice(key, jnp.array([-6, -4, -1.5, 0.5, 1, 3, 4, 6], dtype), shape)


def embed(rows=32, cls=nnx.Embed, **options):
    """Returns a layer that is square by default, so that a transposed table has the right shape and wrong values."""
    return cls(rows, 32, embedding_init=exact_in_mxfp4, rngs=nnx.Rngs(0), **options)


class Tied(nnx.Module):
    def __init__(self, how):
        self.how, self.embed = how, embed()
        self.mlp = nnx.Linear(32, 32, kernel_init=exact_in_mxfp4, rngs=nnx.Rngs(1))
        if how == "variable":
            self.head = nnx.Einsum("...d,vd->...v", (32, 32), rngs=nnx.Rngs(2))
            self.head.kernel = self.embed.embedding

    def __call__(self, tokens):
        x, table = self.mlp(self.embed(tokens)), self.embed.embedding
        return {
            "attend": lambda: self.embed.attend(x),
            "variable": lambda: self.head(x),
            "indexing": lambda: x @ table[...].T,
            "value": lambda: x @ table.value.T,
            "einsum": lambda: jnp.einsum("...d,vd->...v", x, table),
        }[self.how]()


def frozen(model):
    return {path[0] for path, _ in nnx.to_flat_state(nnx.state(model, qnn.QuantizedParam))}


@pytest.mark.parametrize(
    ("how", "head"),
    [
        ("attend", ["matmul"]),
        ("variable", ["matmul"]),
        *(pytest.param(how, ["dequantize"], marks=SLOW) for how in ("indexing", "value", "einsum")),
    ],
)
def test_a_tied_head_shares_one_prepared_table(how, head):
    stock = Tied(how)
    model = qnn.quantize_model(stock, "mxfp4", filter=True)
    assert frozen(model) == {"embed", "mlp"}
    assert isinstance(model.embed, nnx.Embed)
    assert storage.is_prepared(model.embed.embedding.get_value())
    table, kernel = oracle.values(stock.embed.embedding[...]), oracle.values(stock.mlp.kernel[...])
    np.testing.assert_array_equal(nnx.jit(Tied.__call__)(model, TOKENS), table[TOKENS] @ kernel @ table.T)
    assert [report.op for report in jbs.explain(Tied.__call__, model, TOKENS)] == ["take", "matmul", *head]


@pytest.mark.parametrize("how", ["attend", "variable"])
def test_without_a_filter_an_embed_and_its_head_stay_plain(how):
    model = qnn.quantize_model(Tied(how), "mxfp4")
    assert frozen(model) == {"mlp"}
    assert how == "attend" or model.head.kernel is model.embed.embedding
    with pytest.raises(ValueError, match="taken only by a filter; give filter=True"):
        qnn.quantize_model(model, "mxfp4")
    assert frozen(qnn.quantize_model(model, "mxfp4", filter=True)) == {"embed", "mlp"}


def test_a_filter_that_leaves_a_head_plain_leaves_its_table_plain():
    def but_head(path, layer):
        return "head" not in path

    assert frozen(qnn.quantize_model(Tied("variable"), "mxfp4", filter=but_head)) == {"mlp"}
    assert frozen(qnn.quantize_model(Tied("attend"), "mxfp4", filter=but_head)) == {"embed", "mlp"}
    with pytest.raises(ValueError, match="embed: its embedding is tied to head/kernel, which is not being quantized"):
        qnn.quantize_model(Tied("variable"), "mxfp4", filter=nnx.Embed)


def test_a_layer_that_contracts_the_rows_cannot_share_the_table():
    model = Tied("attend")
    model.mlp.kernel = model.embed.embedding
    with pytest.raises(ValueError, match="tied to mlp/kernel, which would be blocked along other axes"):
        qnn.quantize_model(model, "mxfp4", filter=True)


class Scaled(nnx.Embed):
    def __call__(self, inputs):
        return 4 * super().__call__(inputs)


def promote_dtype(arrays, dtype, inexact=True):
    *query, table = arrays
    assert len(query) == inexact
    return *(jnp.abs(x).astype(jnp.float32) for x in query), table.astype(jnp.float32)


@pytest.mark.parametrize(
    "options",
    [
        {"rows": 1, "dtype": jnp.bfloat16},
        pytest.param({"rows": 70, "dtype": jnp.bfloat16}, marks=SLOW),
        pytest.param({"param_dtype": jnp.bfloat16}, marks=SLOW),
        pytest.param({"param_dtype": jnp.bfloat16, "dtype": jnp.float32}, marks=SLOW),
        pytest.param({"param_dtype": jnp.bfloat16, "promote_dtype": promote_dtype}, marks=SLOW),
        pytest.param({"cls": Scaled}, marks=SLOW),
    ],
)
def test_results_and_dtypes_are_flax_s(rng, options):
    stock, tokens, query = embed(**options), np.array([0, -1, 99], np.int8), rng.integers(-1, 2, (2, 3, 32))
    run = nnx.jit(lambda layer: (layer(tokens), layer.attend(query), layer.attend(query[0, 0] / 2)))
    for ours, theirs in zip(run(qnn.quantize_model(stock, "mxfp4", filter=True)), run(stock), strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_array_equal(oracle.values(ours), oracle.values(theirs), strict=True)


def test_what_flax_refuses_or_would_do_to_the_table_is_refused():
    with pytest.raises(ValueError, match="Input type must be an integer"):
        qnn.quantize_model(embed(), "mxfp4", filter=True)(jnp.zeros(2))
    with pytest.raises(ValueError, match="promote_dtype does more than cast"):
        qnn.quantize_model(embed(promote_dtype=lambda arrays, **_: [x / 2 for x in arrays]), "mxfp4", filter=True)


@SLOW
def test_attend_quantizes_its_query_by_input_format(rng):
    stock, x = embed(), normal(rng, 3, 32, dtype=jnp.float32)
    layer = qnn.quantize_model(stock, "mxfp4", filter=True, input_format="mxfp8")
    oracle.assert_product(layer.attend(x), jbs.quantize(x, "mxfp8"), stock.embedding[...].T)


@SLOW
@pytest.mark.parametrize("transform", [nnx.vmap, lambda f: nnx.scan(f, in_axes=0, out_axes=0)], ids=["vmap", "scan"])
def test_a_stack_of_tables(transform):
    stock = nnx.vmap(lambda key: nnx.Embed(40, 32, embedding_init=exact_in_mxfp4, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0), 2)
    )
    rows = transform(lambda layer: layer(TOKENS))(qnn.quantize_model(stock, "mxfp4", filter=True))
    np.testing.assert_array_equal(rows, oracle.values(stock.embedding[...])[:, TOKENS])


@SLOW
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_table_stays_sharded_by_its_annotation(kind):
    mesh, wanted = meshes.make(kind), jax.P("data", None, None)
    with jax.set_mesh(mesh):
        stock = embed(96, embedding_metadata={"out_sharding": ("model", None)})
        layer = qnn.quantize_model(stock, "mxfp4", filter=True)
        rows = nnx.jit(lambda layer: layer(TOKENS, out_sharding=wanted))(layer)
        logits = nnx.jit(lambda layer: layer.attend(rows))(layer)
    table = oracle.values(stock.embedding[...])
    np.testing.assert_array_equal(rows, table[TOKENS])
    np.testing.assert_array_equal(logits, table[TOKENS] @ table.T)
    assert layer.embedding.sharding.spec == jax.P(None, "model")
    assert logits.sharding.spec[-1] == "model"
    assert kind == "auto" or rows.sharding.spec == wanted
