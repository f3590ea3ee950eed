"""Checks which buffers `custom_call` binds to the parameters of each kernel of a launch."""

import dataclasses
import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_blockscale.backends.gpu.kernel import Kernel, Parameters
from jax_blockscale.backends.gpu.launch import CompiledKernel, custom_call
from support.operands import abstract


@pytest.fixture
def launch(monkeypatch):
    """Launches a kernel for each `Parameters`. The tests tell buffers apart by their lengths."""

    def launch(*kernels):
        seen = types.SimpleNamespace()

        def ffi_call(_, results, input_output_aliases):
            def call(*operands, buffer_bytes, **attributes):
                lengths = [x.shape[0] for x in (*operands, *results)]
                assert buffer_bytes.tolist() == [4 * length for length in lengths]
                seen.bound = [[lengths[i] for i in attributes[f"buffers{n}"]] for n in range(attributes["kernels"])]
                seen.aliases = input_output_aliases
                return [np.zeros(result.shape, result.dtype) for result in results]

            return call

        monkeypatch.setattr(jax.ffi, "ffi_call", ffi_call)
        seen.returned = [len(x) for x in custom_call("", [CompiledKernel(each, b"") for each in kernels], False)]
        return seen

    return launch


def vector(length):
    return abstract(length, dtype=jnp.float32)


def kernel(operands, result_lengths, follows=()):
    parameters = Parameters(follows)
    for operand in operands:
        parameters.operand(operand)
    for length in result_lengths:
        parameters.result(vector(length), f"vector{length}")
    return Kernel("jbs_test", [], "", 1, 1, parameters)


@pytest.mark.parametrize("order", list(itertools.permutations([2, 10, 11])), ids=str)
def test_a_later_kernel_reads_an_earlier_ones_results_in_whatever_order_it_declares_them(launch, order):
    first = kernel([vector(1)], [10, 11])
    buffers = {2: vector(2), 10: first.results[0], 11: first.results[1]}
    seen = launch(first, kernel([buffers[length] for length in order], [20]))
    assert (seen.bound, seen.returned) == ([[1, 10, 11], [*order, 20]], [20])


def test_results_of_one_type_are_not_mistaken_for_each_other():
    first, second = kernel([], [10]), kernel([], [10])
    compiled = [CompiledKernel(each, b"") for each in (first, second, kernel([*second.results, *first.results], [10]))]
    (call, _) = jax.make_jaxpr(lambda: custom_call("target", compiled, False))().eqns
    assert np.asarray(dict(call.params["attributes"])["buffers2"].val).tolist() == [1, 0, 2]


def test_a_kernel_with_no_results_goes_on_with_those_of_the_one_that_it_follows(launch):
    first = kernel([vector(1)], [10, 11])
    seen = launch(first, kernel([vector(2)], [], follows=[first]))
    assert (seen.bound, seen.returned) == ([[1, 10, 11], [10, 11, 2]], [10, 11])


def test_the_kernel_that_has_the_outputs_need_not_be_the_last_with_results(launch):
    first = kernel([vector(1)], [10])
    second = dataclasses.replace(kernel([], [20, 21], follows=[first]), has_outputs=True)
    assert launch(first, second, kernel([], [30], follows=[first, second])).returned == [20, 21]


def test_a_later_kernel_updates_an_operand_in_place(launch):
    first = kernel([vector(1)], [10])
    second = kernel(first.results, [20])
    second.parameters.updated(vector(2))
    seen = launch(first, second)
    assert (seen.bound[1], seen.aliases) == ([10, 2, 20, 2], {1: 2})
