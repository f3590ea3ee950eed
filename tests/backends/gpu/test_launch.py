"""Checks which buffers `custom_call` binds to the parameters of each kernel of a launch, and which may overlap."""

import dataclasses
import itertools
import types

import jax
import numpy as np
import pytest

from jax_blockscale.backends.gpu.join import Input, JoinedCall
from jax_blockscale.backends.gpu.kernel import Kernel, Parameters, Pdl
from jax_blockscale.backends.gpu.launch import CompiledKernel, custom_call


def planned(*kernels):
    """Returns the `Call` of these kernels, and the lengths of its buffers, by which the tests tell them apart."""
    compiled = [CompiledKernel(each, b"") for each in kernels]
    (equation,) = jax.make_jaxpr(lambda: custom_call("target", compiled, True))().eqns
    call = equation.params["call"]
    return call, [x.shape[0] for x in (*(var.aval for var in equation.invars), *call.results)]


def launch(*kernels):
    call, lengths = planned(*kernels)
    bound = [[lengths[index] for index in each.buffers] for each in call.launches]
    returned = [call.results[index].shape[0] for index in call.returned]
    return types.SimpleNamespace(bound=bound, returned=returned, aliases=call.aliases)


def vector(length):
    return np.zeros(length, np.float32)


def kernel(operands, result_lengths, follows=()):
    parameters = Parameters(follows)
    for operand in operands:
        parameters.operand(operand)
    for length in result_lengths:
        parameters.result(vector(length), f"vector{length}")
    return Kernel("jbs_test", [], "", 1, 1, parameters)


@pytest.mark.parametrize("order", list(itertools.permutations([2, 10, 11])), ids=str)
def test_a_later_kernel_reads_an_earlier_ones_results_in_whatever_order_it_declares_them(order):
    first = kernel([vector(1)], [10, 11])
    buffers = {2: vector(2), 10: first.results[0], 11: first.results[1]}
    seen = launch(first, kernel([buffers[length] for length in order], [20]))
    assert (seen.bound, seen.returned) == ([[1, 10, 11], [*order, 20]], [20])


def test_results_of_one_type_are_not_mistaken_for_each_other():
    first, second = kernel([], [10]), kernel([], [10])
    call, _ = planned(first, second, kernel([*second.results, *first.results], [10]))
    assert call.launches[2].buffers == [1, 0, 2]


def test_a_kernel_with_no_results_goes_on_with_those_of_the_one_that_it_follows():
    first = kernel([vector(1)], [10, 11])
    seen = launch(first, kernel([vector(2)], [], follows=[first]))
    assert (seen.bound, seen.returned) == ([[1, 10, 11], [10, 11, 2]], [10, 11])


def test_the_kernel_that_has_the_outputs_need_not_be_the_last_with_results():
    first = kernel([vector(1)], [10])
    second = dataclasses.replace(kernel([], [20, 21], follows=[first]), has_outputs=True)
    assert launch(first, second, kernel([], [30], follows=[first, second])).returned == [20, 21]


def test_a_later_kernel_updates_an_operand_in_place():
    first = kernel([vector(1)], [10])
    second = kernel(first.results, [20])
    second.parameters.updated(vector(2))
    seen = launch(first, second)
    assert (seen.bound[1], seen.aliases) == ([10, 2, 20, 2], {1: 2})


@pytest.mark.parametrize(
    ("between", "uses_pdl", "reads_early"),
    [
        ([], True, False),
        ([Pdl.TRIGGERS_FIRST], True, False),
        ([Pdl.WAITS_FIRST], True, True),
        ([Pdl.WAITS_FIRST, Pdl.TRIGGERS_FIRST], True, True),
        ([Pdl.NONE], False, False),
    ],
)
def test_a_joined_kernel_reads_a_result_early_only_once_its_writer_has_ended(between, uses_pdl, reads_early):
    def add(pdl, source):
        each = dataclasses.replace(kernel([operand := vector(1)], [1]), pdl=pdl)
        each.parameters.is_complete(operand)
        return joined.add(planned(each)[0], [Input(source)])[0]

    joined = JoinedCall()
    written = add(Pdl.WAITS_FIRST, "x")
    for pdl in between:
        add(pdl, "x")
    last = joined.call([add(Pdl.WAITS_FIRST, written)]).launches[-1]
    assert (last.uses_pdl, last.scalars) == (uses_pdl, [reads_early])
