"""Checks, with no GPU, that the text edits and stand-in headers of the GPU tests still match the kernels' headers."""

import pytest

from simulators.sm100 import sm100_simulator
from support.gpu import header_edits
from support.paths import KERNELS, SIMULATORS

# The edits of one entry are made together, in this order.
EDITS = {
    "sm100 on Hopper": header_edits.SM100_HOOKS_ON_HOPPER,
    "sm100 on a CPU": header_edits.SM100_HOOKS_ON_CPU,
    "racecheck": header_edits.FOR_RACECHECK,
    "stages released too soon": [*header_edits.EVERY_LANE_RELEASES, *header_edits.STAGES_RELEASED_TOO_SOON],
    "gfx942": [header_edits.GFX942_COPIES],
    **{f"{tool} fault": [edit] for tool, edit in header_edits.SANITIZER_FAULTS.items()},
    **{f"sm100: {name}": [edit] for name, (edit, _) in header_edits.SM100_FAULTS.items()},
    **{f"sm120: {name}": [edit] for name, (edit, _) in header_edits.SM120_FAULTS.items()},
    **{f"gfx950: {name}": [edit] for name, (edit, _) in header_edits.GFX950_FAULTS.items()},
}


@pytest.mark.parametrize("edits", EDITS.values(), ids=EDITS)
def test_each_edit_finds_its_text_as_often_as_it_must(edits):
    headers = {edit.header: (KERNELS / edit.header).read_text() for edit in edits}
    assert header_edits.edited(headers, edits) != headers


@pytest.mark.parametrize("text", ["none", "old and old"])
def test_an_edit_that_does_not_is_refused(text):
    with pytest.raises(AssertionError, match="times, and not 1"):
        header_edits.Edit("some.cuh", "old", "new").applied_to(text)


def test_each_stand_in_header_has_a_real_one_to_shadow():
    in_place = ["sm120/instructions.cuh", "gfx950/copy.cuh"]  # these have the same path in both folders
    assert all((SIMULATORS / path).exists() and (KERNELS / path).exists() for path in in_place)
    host = SIMULATORS / "host"
    assert all((KERNELS / path.relative_to(host)).exists() for path in host.rglob("*.cuh"))
    assert all((KERNELS / path).exists() and own.exists() for path, own in sm100_simulator.OnCpu.stand_ins.items())
