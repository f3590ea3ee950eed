"""Tests `einsum` and `dot_general` against float64. `JBS_TEST_SEEDS=100:400` draws other random contractions."""

import functools
import math
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.ops.matmul.contraction import NotBlockedAlongK
from support.cases import marked
from support.generators.random_views import PATTERNS, random_pattern, viewed
from support.operands import host_normal, normal
from support.oracles import oracle

CHOSEN = os.environ.get("JBS_TEST_SEEDS")
SEEDS = range(*map(int, CHOSEN.split(":"))) if CHOSEN else marked(range(20), slow=range(2, 20))


class Case:
    """A `Case` is a random contraction of activations `x` and a weight `w`, whose axes are letters."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        batch, self.k, m, n = (
            letters[: rng.choice(counts)]
            for letters, counts in [("ab", [0, 0, 1, 2]), ("ijk", [1, 1, 2, 2, 3]), ("mp", 3), ("xyz", [0, 1, 2, 2, 3])]
        )
        self.sizes = {letter: int(rng.choice([1, 2, 2, 3, 4])) for letter in batch + self.k + m + n}
        for letters in filter(None, (self.k, n)):
            self.sizes[rng.choice([*letters])] = int(rng.choice([1, 5, 16, 40, 64, 130]))
        if rng.random() < 0.08:
            self.sizes[rng.choice([*self.sizes])] = 0
        self.x, self.w, self.result = map(self.shuffled, (batch + self.k + m, batch + self.k + n, batch + m + n))
        self.batch = batch
        self.blocked = self.shuffled(self.k)[: len(self.k) if rng.random() < 0.7 else 1]

    def shuffled(self, letters):
        return "".join(self.rng.permutation([*letters]))

    def shape(self, letters):
        return tuple(self.sizes[letter] for letter in letters)

    def quantized(self, letters, **sizes):
        """Returns an operand that is blocked along `self.blocked`, and stored in any way."""
        others = [letter for letter in letters if letter not in self.blocked]
        stored = random_pattern(self.rng, "", others).removesuffix("_") + self.blocked
        format = str(self.rng.choice([*oracle.FORMATS]))
        q, values = viewed(self.rng, format, f"{stored} -> {' '.join(letters)}", **self.sizes | sizes)
        return jbs.prepare(q) if self.rng.random() < 0.5 else q, values

    def plain(self, letters, **sizes):
        dtype = [np.float32, jnp.bfloat16][self.rng.integers(2)]
        x = np.asarray(host_normal(self.rng, *((self.sizes | sizes)[letter] for letter in letters), dtype=dtype))
        return x, x

    def rounded(self, x, letters, format, k):
        """Returns the values that `x` has once it is quantized with the letters `k` as one axis."""
        order = [letter for letter in letters if letter not in k] + [*k]
        moved = x.transpose([*map(letters.index, order)])
        rows = moved.reshape(math.prod(self.shape(order[: -len(k)])), math.prod(self.shape(k)))
        q = jbs.quantize(rows, format, tensor_scale="row" if format == "nvfp4" else None)
        return oracle.values(q).reshape(moved.shape).transpose([*map(order.index, letters)])

    def bias(self):
        shape = [size if self.rng.random() < 0.6 else 1 for size in self.shape(self.result)]
        return np.asarray(host_normal(self.rng, *shape[self.rng.integers(len(shape) + 1) :]))

    @property
    def subscripts(self):
        return f"{self.x},{self.w}->{self.result}"


@pytest.mark.parametrize("seed", SEEDS)
def test_random_einsums(on_cpu, seed):
    case = Case(seed)
    rng, options = case.rng, {}
    kind = rng.choice(["weight", "weight", "swapped", "both", "input_format", "recipe", "plain"])
    x_sizes, w_sizes = {}, {}
    if kind in ("weight", "swapped", "plain"):
        if case.batch and rng.random() < 0.4:
            (x_sizes if rng.random() < 0.5 else w_sizes)[case.batch[0]] = 1
        if rng.random() < 0.15:
            x_sizes[case.k[0]] = 1
        if case.result and rng.random() < 0.15:  # an axis that is summed, perhaps of one operand only
            case.result = case.result[1:]
    x, x_values = (case.quantized if kind == "both" else case.plain)(case.x, **x_sizes)
    w, w_values = (case.plain if kind in ("recipe", "plain") else case.quantized)(case.w, **w_sizes)
    if kind == "input_format" and math.prod(case.shape(case.blocked)) > 1:
        options["input_format"] = str(rng.choice(["mxfp8", "nvfp4", "fp8_1x128", "mxint8"]))
        x_values = case.rounded(x, case.x, options["input_format"], case.blocked)
    if kind == "recipe":
        options["recipe"], k = "mxfp8", [letter for letter in case.w if letter in case.k]
        x_values, w_values = case.rounded(x, case.x, "mxfp8", k), case.rounded(w, case.w, "mxfp8", k)

    subscripts = f"{case.w},{case.x}->{case.result}" if kind == "swapped" else case.subscripts
    if rng.random() < 0.3 and case.result:
        subscripts = subscripts.replace(rng.choice([*case.result]), "...")
    elif rng.random() < 0.2 and not case.batch:
        subscripts, case.result = subscripts.partition("->")[0], sorted({*case.x} ^ {*case.w})
    bias = case.bias() if rng.random() < 0.4 else None
    factor = np.asarray(rng.choice([-2, 0.5, 1], case.shape(case.result)), np.float32)
    has_epilogue = rng.random() < 0.4
    einsum = functools.partial(
        jbs.einsum, subscripts, bias=bias, epilogue=(lambda y: y * factor) if has_epilogue else None, **options
    )
    operands, values = ((w, x), (w_values, x_values)) if kind == "swapped" else ((x, w), (x_values, w_values))

    out_dtype = jnp.float32 if (has_out_format := rng.random() < 0.2 and len(case.result) > 0) else None
    result = jax.jit(functools.partial(einsum, out_dtype=out_dtype))(*operands)
    assert result.dtype == (out_dtype or jnp.result_type(x.dtype, w.dtype))
    undone = (np.asarray(result) / factor).astype(result.dtype) if has_epilogue else result
    oracle.Einsum(subscripts, *values, bias).assert_is(undone, f"{subscripts} of {operands}")
    if has_out_format:
        quantized = jax.jit(functools.partial(einsum, out_dtype=out_dtype, out_format="mxfp8"))(*operands)
        oracle.assert_same_bytes(quantized, jbs.quantize(result, "mxfp8"))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_dot_generals_under_transformations(on_cpu, seed):
    case = Case(seed)
    rng, (w, w_values) = case.rng, case.quantized(case.w)
    xs = host_normal(rng, 2, *case.shape(case.x))
    sides = (case.x, case.w) if (is_weight_last := rng.random() < 0.7) else (case.w, case.x)
    numbers = [[tuple(map(side.index, letters)) for side in sides] for letters in (case.k, case.batch)]
    result = case.batch + "".join(letter for letter in "".join(sides) if letter not in case.k + case.batch)

    def dot(x, w):
        return jbs.dot_general(*((x, w) if is_weight_last else (w, x)), numbers)

    def check(subscripts, got, *operands):
        oracle.Einsum(subscripts, *operands).assert_is(got, f"{subscripts} of {w}")

    transformation = rng.choice(["vmap", "vmap both", "scan", "grad"])
    if transformation == "grad":
        cotangent = np.asarray(host_normal(rng, *case.shape(result)))
        (dx,) = jax.jit(lambda x, w: jax.vjp(lambda x: dot(x, w), x)[1](cotangent))(xs[0], w)
        check(f"{result},{case.w}->{case.x}", dx, cotangent, w_values)
    elif transformation == "vmap":
        check(f"l{case.x},{case.w}->l{result}", jax.jit(jax.vmap(dot, (0, None)))(xs, w), xs, w_values)
    else:
        mapped = jax.vmap(dot) if transformation == "vmap both" else lambda *all: jax.lax.map(lambda x: dot(*x), all)
        check(f"l{case.x},{case.w}->l{result}", jax.jit(mapped)(xs, jbs.stack([w, w])), xs, w_values)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_operands_blocked_along_any_axes_are_multiplied_or_refused(on_cpu, seed):
    case = Case(seed)
    rng = case.rng

    def quantized(letters):
        first, format = int(rng.integers(len(letters))), rng.choice(["nvfp4", "fp8_128x128"][: len(letters)])
        axis = tuple(range(first, min(first + rng.integers(1, 3), len(letters))))
        return jbs.quantize(host_normal(rng, *case.shape(letters)), str(format), axis=axis)

    x, w = quantized(case.x) if rng.random() < 0.25 else host_normal(rng, *case.shape(case.x)), quantized(case.w)
    try:
        result = jax.jit(functools.partial(jbs.einsum, case.subscripts))(x, w)
    except NotBlockedAlongK:
        assert isinstance(x, jbs.QuantizedArray) or not all(case.w[axis] in case.k for axis in np.ravel(w.axis))
    else:
        oracle.Einsum(case.subscripts, x, w).assert_is(result)


@pytest.mark.slow_on("reference")
def test_the_projections_of_attention(rng, implementation):
    x, bias = normal(rng, 2, 9, 96), host_normal(rng, 3, 24)
    up, up_values = viewed(rng, "nvfp4", PATTERNS["heads"], D=96, S=24)
    down, down_values = viewed(rng, "mxfp4", PATTERNS["output"], D=96, S=24)
    einsum = functools.partial(jbs.einsum, implementation=implementation)

    @jax.jit
    def project(x, up, down):
        heads = einsum("btd,dhs->bths", x, up, bias=bias)
        return heads, einsum("bths,hsd->tbd", heads, down, epilogue=lambda y: y / 2)

    heads, y = project(x, *jbs.prepare((up, down), target=implementation))
    oracle.Einsum("btd,dhs->bths", x, up_values, bias).assert_is(heads)
    oracle.Einsum("bths,hsd->tbd", heads, down_values / 2).assert_is(y)


@pytest.mark.parametrize(
    ("subscripts", "pattern", "shape"),
    [
        ("td,dhs->ths", "HS D -> D H S", (4, 40)),
        ("td,dhs->hts", "HS D -> D H S", (4, 40)),
        ("ths,hsd->td", "D HS -> H S D", (4, 3, 8)),
        ("td,hds->ths", "HS D -> H D S", (4, 40)),
        ("ths,shd->td", "D HS -> S H D", (4, 3, 8)),
        ("tld,dlf->tlf", "L F D -> D L F", (4, 2, 40)),
        ("td,ldhs->lths", "L HS D -> L D H S", (4, 40)),
    ],
)
def test_a_weight_made_for_its_einsum_is_one_prepared_matmul(rng, on_cpu, subscripts, pattern, shape):
    w = jax.eval_shape(jbs.prepare, viewed(rng, "mxfp4", pattern)[0])
    einsum, x = functools.partial(jbs.einsum, subscripts), jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    (report,) = jbs.explain(einsum, x, w)
    assert (report.op, report.config["prepared"], report.outside) == ("matmul", True, ())
    moves = {eqn.primitive.name for eqn in jax.make_jaxpr(einsum)(x, w).eqns if eqn.outvars[0].aval.dtype == np.uint8}
    assert moves <= {"reshape", "broadcast_in_dim"}


def test_square_blocks_serve_the_other_axes_too(rng):
    w, values = viewed(rng, "fp8_128x128", PATTERNS["heads"])
    x = host_normal(rng, 4, 3, 8)
    oracle.Einsum("ths,dhs->td", x, values).assert_is(jax.jit(functools.partial(jbs.einsum, "ths,dhs->td"))(x, w))
    with pytest.raises(ValueError, match="quantize it with axis=-1"):  # each head has only a part of a block
        jbs.einsum("ths,dhs->thd", x, w)


@pytest.mark.parametrize(
    ("subscripts", "pattern", "shape", "message"),
    [
        ("ths,dhs->td", "HS D -> D H S", (4, 3, 8), r"blocked along axis -3, but .* quantize it with axis=\(-2, -1\)"),
        ("ts,hsd->thd", "D HS -> H S D", (4, 8), r"\(-3, -2\), but axis -2 is contracted; quantize it with axis=-2"),
        ("ths,hds->td", "HS D -> H D S", (4, 3, 8), r"\(-3, -1\) are contracted; quantize it with axis=-1"),
        ("t,df->tdf", "F D -> D F", (4,), "none of its axes is contracted; dequantize it"),
        ("tk,kf->tf", "E F D -> ED F", (4, 80), "only a part of axis -2, but .* quantize it with axis=-2"),
        ("td,dhh->th", "HL D -> D H L", (4, 40), "cannot repeat a subscript; dequantize"),
        ("td,dhs->ths", "HS D -> D H S", (4, 41), "the sizes 41 and 40"),
        ("td,dh->th", "HS D -> D H S", (4, 40), "2 subscripts to an operand of shape"),
        ("td->t", "HS D -> D H S", (4, 40), "number of operands"),
        ("...d,dhs,...s->...", "HS D -> D H S", (4, 40), "operands"),
        ("td,dhs->tt", "HS D -> D H S", (4, 40), "more than once"),
        ("td,dhs->tq", "HS D -> D H S", (4, 40), "did not appear"),
    ],
)
def test_what_is_refused(rng, subscripts, pattern, shape, message):
    w, _ = viewed(rng, "mxfp4", pattern, L=3)
    with pytest.raises(ValueError, match=message):
        jbs.einsum(subscripts, np.ones(shape, np.float32), w)


def test_activations_must_be_blocked_as_the_weight_is(rng):
    x, w = viewed(rng, "mxfp4", "F SH -> F H S")[0], viewed(rng, "mxfp4", PATTERNS["output"])[0]
    with pytest.raises(ValueError, match=r"shape \(5, 3, 8\) is blocked .* quantize it with axis=\(-2, -1\)"):
        jbs.einsum("ths,hsd->td", x, w)
    with pytest.raises(ValueError, match=r"quantize it with axis=-1"):
        jbs.dot_general(np.ones((4, 40), np.float32), w, (((1,), (2,)), ((), ())))
