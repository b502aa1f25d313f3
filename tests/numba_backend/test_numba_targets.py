"""The Numba loops, compiled for processors that this one may not be. They are read, not run."""

import re
from unittest import mock

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

from fusestep.kernels.numba_backend import formats, frames, loops, memory
from fusestep.kernels.tables import ABSENT, BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, INT16

PROCESSORS = [
    ("aarch64-unknown-linux-gnu", "generic", ""),
    ("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+f16c,+avx512f"),
    ("x86_64-unknown-linux-gnu", "x86-64", ""),
]
LOOPS = [
    (loops.update, (FLOAT16, FLOAT64, FLOAT32, FLOAT32, True)),
    (loops.update, (BFLOAT16, BFLOAT16, INT8, INT8, True)),
    (loops.update, (BFLOAT16, BFLOAT16, FLOAT32, INT16, True)),
    (loops.cast, (FLOAT64, FLOAT16, ABSENT, ABSENT)),
]


def assembly(processor, emit):
    triple, name, features = processor
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [memory.I64] * 2), "f")
    builder = ir.IRBuilder(function.append_basic_block())
    emit(builder, *function.args)
    builder.ret_void()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(name, features)
    return machine.emit_assembly(llvm.parse_assembly(str(module)))


@pytest.fixture(params=PROCESSORS, ids=lambda processor: processor[1])
def processor(request, monkeypatch):
    for module in (formats, frames, memory):
        monkeypatch.setattr(module, "processor", mock.Mock(return_value=request.param))
    return request.param


@pytest.mark.parametrize(("emit", "variant"), LOOPS, ids=["float16", "compact", "bfloat16", "cast"])
def test_a_loop_fuses_no_multiply_and_calls_nothing_that_numba_may_lack(processor, emit, variant):
    code = assembly(processor, lambda *arguments: loops.emit_loop(emit, variant, *arguments))
    assert re.search(r"sqrt|cvt", code)
    assert not re.findall(r"\b(?:v?fn?m(?:add|sub)\w*|fml[as])\b|\b__\w+", code)


def test_the_floating_point_mode_is_set_and_restored(processor):
    assert len(re.findall(r"ldmxcsr|msr\s+FPCR", assembly(processor, memory._call_in_default_mode))) == 2
