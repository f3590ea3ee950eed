"""Reruns contract tests on `sm100`'s own kernels.

Those tests mostly have plain activations, which these kernels do not take. So here every matmul is given an
`input_format`, and the oracle sees x as that rounds it. The bounds stay the same.
"""

import functools

import jax.numpy as jnp
import pytest

import jax_blockscale as jbs
from ops.epilogue import test_epilogue, test_out_format
from ops.matmul import test_matmul, test_ragged_dot, test_segmented
from simulators.sm100 import sm100_simulator
from support.oracles import oracle

pytestmark = pytest.mark.thorough


@pytest.fixture(params=["cpu", *sm100_simulator.ON_GPUS])
def implementation(request, monkeypatch):
    def x_format(w):
        return "nvfp4" if w.format == "nvfp4" else getattr(request.cls, "mx_format", "mxfp8")

    def quantizing(matmul, x, w, *arguments, **options):
        if options.get("implementation") == "sm100" and not isinstance(x, jbs.QuantizedArray):
            options["input_format"] = options.get("input_format") or x_format(w)
        return matmul(x, w, *arguments, **options)

    def rounding(self, x, w, *arguments, init, **options):
        if not isinstance(x, jbs.QuantizedArray):
            tensor_scale = "row" if w.format == "nvfp4" else None
            rows = jbs.quantize(jnp.atleast_2d(x), x_format(w), tensor_scale=tensor_scale)
            x = oracle.values(rows).reshape(x.shape)
        init(self, x, w, *arguments, **options)

    for name in "matmul", "ragged_dot":
        monkeypatch.setattr(jbs, name, functools.partial(quantizing, getattr(jbs, name)))
    for product in oracle.Product, oracle.RaggedProduct:
        monkeypatch.setattr(product, "__init__", functools.partialmethod(rounding, init=product.__init__))
    with sm100_simulator.installed(request.param):
        yield "sm100"


@pytest.fixture
def epilogue_backend(implementation):
    return implementation


@pytest.fixture
def kernel_backend(implementation):
    return implementation


def with_tests(module, names, **narrowed):
    """Gives a class those tests of the module. `narrowed` ones keep only the cases whose pairs are native."""

    def decorate(cls):
        for name in names.split():
            setattr(cls, f"test_{name}", staticmethod(getattr(module, f"test_{name}")))
        for name, (parameters, cases) in narrowed.items():
            test = getattr(module, f"test_{name}")
            copy = functools.wraps(test, updated=())(lambda test=test, **arguments: test(**arguments))
            setattr(cls, f"test_{name}", staticmethod(pytest.mark.parametrize(parameters, cases)(copy)))
        return cls

    return decorate


@with_tests(
    test_matmul,
    """sizes dtypes broadcasting forced_split_k extreme_scale_bytes a_block_far_below_its_rows_largest
    each_column_keeps_its_tensor_scale subnormal_e4m3_scales stale_memory_is_not_read""",
    input_format_quantizes_each_row_of_x=("x_format, w_format", [("mxfp6", "mxfp4"), ("nvfp4", "nvfp4")]),
    m_of_one_or_two=("format, m", [("mxfp4", 1), ("nvfp4", 1), ("mxfp6_e3m2", 2), ("mxfp8_e5m2", 2)]),
    nan_reaches_only_its_row_and_column=("format", ["mxfp4", "nvfp4", "mxfp8"]),
    long_k=("format, one, scale, precision", [("mxfp4", 2, 127, None), ("mxfp8_e4m3", 0x38, 127, None)]),
)
class TestMatmul:
    @pytest.fixture
    def matmul(self, implementation):
        return functools.partial(jbs.matmul, implementation=implementation)


@with_tests(
    test_epilogue,
    """scalars_rows_columns_and_full_arrays operands_that_broadcast_over_some_batch_axes
    operands_and_results_follow_the_weights_batch_axes coordinates_and_masks pairs_transposes_and_tuples
    gated_activations an_explicit_cast_rounds what_cannot_fuse_runs_afterwards dropout control_flow_and_nested_calls
    more_operands_than_a_kernel_takes vectors with_split_k_it_runs_once vmap_over_any_operands scan 64_bit_mode""",
)
class TestEpilogue:
    mx_format = "mxfp4"  # which holds these tests' activations exactly

    @pytest.fixture
    def matmul(self, implementation):
        return functools.partial(jbs.matmul, implementation=implementation, out_dtype=jnp.float32)

    @pytest.fixture
    def run(self, rng, matmul):
        def prepared(*shape):
            x, w, y = test_epilogue.operands(rng, (*shape[:-1], 72), (72, shape[-1]))
            return y, lambda epilogue, **options: matmul(x, w, epilogue=epilogue, **options)

        return prepared


@with_tests(
    test_out_format,
    "after_a_matmul short_blocks_transposes_and_remainders under_vmap_each_matrix_has_its_own_scales",
)
class TestOutFormat:
    pass


@with_tests(
    test_ragged_dot,
    """any_sizes_and_offsets_share_one_compilation only_the_local_experts_rows_are_filled
    wide_integers_do_not_wrap_into_range more_groups_than_a_warp_has_lanes nan_stays_in_its_row_and_its_expert
    epilogues_leave_zeros_outside_the_groups quantized_results vmap nested_vmap_and_a_mapped_epilogue""",
    formats=("x_format, format", [("mxfp8", "mxfp8_e4m3"), ("mxfp8", "mxfp6_e3m2"), ("mxfp4",) * 2, ("nvfp4",) * 2]),
)
class TestRaggedDot:
    @pytest.fixture
    def ragged_dot(self, implementation):
        return functools.partial(jbs.ragged_dot, implementation=implementation)


@with_tests(
    test_segmented,
    "bad_bounds_are_clamped an_empty_segment_is_zero_beside_nans",
    each_segment_is_a_matmul=("format", ["mxfp8_e4m3", "nvfp4", "mxfp4"]),
    plain_activations_are_quantized=("format", ["mxfp8_e4m3", "nvfp4", "mxfp4"]),
)
class TestSegmented:
    pass
