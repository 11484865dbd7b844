"""Each opcode's test notices when that opcode's handler alone is broken."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from moeverify.simulator import blocks, control, floats

# These change nothing that is modelled, so doing nothing is right.
INERT = {*control._TIMING.split(), "s_sendmsg", "s_set_vgpr_msb", "s_barrier_signal"}
# Only the last step of a division computes anything.
INERT |= set(floats.DIVISION_STEPS[:-1])


@pytest.fixture(scope="module")
def test_of():
    """By opcode."""
    modules = [runpy.run_path(str(path)) for path in sorted(Path(__file__).parent.glob("test_*.py"))]
    tests = [module["test_opcode"] for module in modules if "test_opcode" in module]
    return {opcode: test for test in tests for opcode in test.pytestmark[0].args[1]}


def does_nothing(step, waves):
    return True


def flips_a_bit(step, waves):
    """In the last register that it writes. Returns whether there is one."""
    before = waves.scalar.copy(), waves.vector.copy(), waves.scc
    step(waves)
    for file, old in ((waves.vector, before[1]), (waves.scalar, before[0])):
        if written := [n for n in range(len(file) - 2) if file[n] is not old[n]]:
            file[written[-1]] = file[written[-1]] ^ np.uint32(1)
            return True
    if waves.scc is not before[2]:
        waves.scc = ~waves.scc
    return waves.scc is not before[2]


def survives(opcode, mutation, test, monkeypatch):
    """None if the mutation made no difference."""
    decode, differed = blocks._DECODERS[opcode], []

    def mutated(instruction):
        step = decode(instruction)
        return lambda waves: differed.append(mutation(step, waves))

    test(opcode)  # It must fail only because of the mutation.
    with monkeypatch.context() as patch:
        patch.setitem(blocks._DECODERS, opcode, mutated)
        blocks.decoded.cache_clear()
        try:
            test(opcode)
        except (Exception, pytest.fail.Exception):
            return False
        finally:
            blocks.decoded.cache_clear()
    return any(differed) or None


def test_every_opcode_has_a_test(test_of):
    assert test_of.keys() == blocks.OPCODES


@pytest.mark.parametrize("mutation", [does_nothing, flips_a_bit])
@pytest.mark.parametrize("one_in", [25, pytest.param(1, marks=pytest.mark.long)])
def test_a_broken_handler_fails_its_test(test_of, monkeypatch, mutation, one_in):
    opcodes = sorted(blocks._DECODERS.keys() - INERT)[::one_in]
    outcomes = {opcode: survives(opcode, mutation, test_of[opcode], monkeypatch) for opcode in opcodes}
    caught = list(outcomes.values()).count(False)
    print(f"{caught} caught among {len(opcodes)} handlers")
    assert [opcode for opcode, survived in outcomes.items() if survived] == []
    assert caught > len(opcodes) / 2
