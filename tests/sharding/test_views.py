"""Arrays that are views of their matrices are sharded by their own axes, and multiplied where they lie."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_blockscale as jbs
from jax_blockscale.array import storage
from support import meshes
from support.cases import marked
from support.generators.random_views import assert_values, viewed
from support.operands import host_normal
from support.oracles import oracle

pytestmark = pytest.mark.usefixtures("on_cpu")

SIZES = {"D": 64, "H": 4, "S": 16, "F": 24, "E": 4, "L": 2, "U": 1}
# Each has the subscripts, the weight's pattern, the specs of the activations and of the weight, and the collectives.
PRODUCTS = {
    "heads": ("td,dhs->ths", "HS D -> D H S", P("data"), P(None, "model"), {}),
    "output": ("ths,hsd->td", "D HS -> H S D", P("data", "model"), P("model"), {"all-reduce": 1}),
    "inner axis": ("td,dlf->tlf", "LF D -> D L F", P("data"), P(None, None, "model"), {}),
    "inside an axis of one": ("td,dus->tus", "US D -> D U S", P("data"), P(None, None, "model"), {}),
    "both row axes": ("td,dhs->hts", "HS D -> D H S", P(), P(None, "model", "data"), {}),
    "rows on both sides": ("td,hds->ths", "HS D -> H D S", P(None, "data"), P("model", "data"), {"all-reduce": 1}),
    "stacked inside": ("ted,def->tef", "E F D -> D E F", P(None, "model"), P(None, "model", "data"), {}),
    "blocked in reverse": ("ths,shd->td", "D HS -> S H D", P(None, "model"), P(None, "model"), {"all-reduce": 1}),
    "spanning rows": ("td,nd->tn", "E F D -> EF D", P("data"), P("model"), {}),
}


@pytest.mark.parametrize("form", marked([jbs.prepare, jbs.unprepare], slow=[jbs.unprepare]))
@pytest.mark.parametrize("name", marked(PRODUCTS, slow=[*PRODUCTS][2:]))
def test_no_weight_is_gathered(rng, mesh, name, form):
    subscripts, pattern, x_spec, w_spec, counts = PRODUCTS[name]
    w, values = viewed(rng, "nvfp4", pattern, **SIZES)
    x = host_normal(rng, *(SIZES.get(letter.upper(), 8) for letter in subscripts.partition(",")[0]))
    outcome = meshes.run(mesh, functools.partial(jbs.einsum, subscripts), (x, form(w)), (x_spec, w_spec))
    oracle.Einsum(subscripts, x, values).assert_is(outcome.result)
    assert outcome.counts == counts


@pytest.mark.slow
@pytest.mark.parametrize("name", PRODUCTS)
def test_gradients_gather_no_weight(rng, mesh, name):
    subscripts, pattern, x_spec, w_spec, _ = PRODUCTS[name]
    w, _ = viewed(rng, "nvfp4", pattern, **SIZES)
    x = host_normal(rng, *(SIZES.get(letter.upper(), 8) for letter in subscripts.partition(",")[0]))
    gradient = jax.grad(lambda x, w: jbs.einsum(subscripts, x, w, epilogue=jnp.square).sum())
    outcome = meshes.check(mesh, gradient, (x, jbs.prepare(w)), (x_spec, w_spec), None)
    assert "all-gather" not in outcome.counts


@pytest.mark.parametrize(
    "spec", marked([P("data", "model"), P(None, "data", "model")], slow=[P("data", "model")]), ids=str
)
def test_out_sharding_describes_the_result(rng, spec):
    w, values = viewed(rng, "nvfp4", "LF HS -> H S L F", **SIZES | {"L": 4})
    x, bias = host_normal(rng, 8, 4, 16), host_normal(rng, 4, 24)
    einsum = functools.partial(jbs.einsum, "ths,hslf->tlf", bias=bias, out_sharding=spec)
    result = meshes.run(meshes.make("explicit"), einsum, (x, w), (P(None, "model"), P("model"))).result
    oracle.Einsum("ths,hslf->tlf", x, values, bias).assert_is(result)
    assert result.sharding.is_equivalent_to(result.sharding.update(spec=spec), 3)


PLACEMENTS = [
    ("LF D -> D L F", P("data", None, "model")),
    *((pattern, spec) for _, pattern, _, spec, _ in PRODUCTS.values()),
    ("E F D -> ED F", P("model", "data")),
    ("E LF D -> ED L F", P("data", None, "model")),
    ("F D -> FD", P("model")),
    ("L HS D -> L D H S", P("data", None, None, "model")),
]


@pytest.mark.parametrize("format", marked(["nvfp4", "fp8_row"], slow=["fp8_row"]))
@pytest.mark.parametrize(("pattern", "spec"), marked(PLACEMENTS, slow=PLACEMENTS[1:]), ids=str)
def test_each_shard_has_its_own_values(rng, mesh, format, pattern, spec):
    q, values = viewed(rng, format, pattern, **SIZES)
    placed = jbs.device_put(jbs.prepare(q), jax.NamedSharding(mesh, spec))
    assert storage.is_prepared(placed)
    expand = functools.partial(jbs.dequantize, dtype=jnp.float32)
    by_shard = jax.shard_map(expand, mesh=mesh, in_specs=(jbs.partition_specs(placed, spec),), out_specs=spec)
    for result in jax.jit(by_shard)(placed), jax.jit(expand)(placed):
        np.testing.assert_allclose(result, values, rtol=2e-7)
        assert result.sharding.is_equivalent_to(jax.NamedSharding(mesh, spec), q.ndim)
    assert_values(jbs.device_put(placed, jax.NamedSharding(mesh, P())), values)


@pytest.mark.slow
@pytest.mark.parametrize("spec", [P(None, "model"), P(None, None, "model"), P("data")], ids=str)
def test_quantizing_and_joining_sharded_arrays(rng, mesh, spec):
    def joined(x):
        q = jbs.quantize(x, "nvfp4", axis=0)
        return q, jbs.dequantize(q), jbs.concatenate([q, q], 1), jbs.stack([q, q])[1]

    meshes.check(mesh, joined, [host_normal(rng, 64, 4, 16)], [spec], None, tolerance=0)


def test_shards_that_cannot_be_are_refused(rng):
    mesh = meshes.make("auto")

    def put(pattern, spec, function=jbs.device_put, **sizes):
        return function(viewed(rng, "mxfp4", pattern, **SIZES | sizes)[0], jax.NamedSharding(mesh, spec))

    with pytest.raises(ValueError, match="only the first can be sharded"):
        put("D HS -> H S D", P(None, "model"))
    with pytest.raises(ValueError, match=r"pad\(q, \(8, 16, 64\)\)"):
        put("D HS -> H S D", P("model"))
    with pytest.raises(ValueError, match="stores inside another; shard it with device_put"):
        put("HS D -> D H S", P(None, None, "model"), jbs.partition_specs)
    with pytest.raises(ValueError, match=r"must divide \(2, 24\)"):
        put("E F D -> ED F", P("model"), E=2)
