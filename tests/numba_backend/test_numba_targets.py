"""The Numba loops, compiled for processors that this one may not be. They are read, not run."""

import re
from unittest import mock

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

from fusestep.kernels.numba.loops import Loop, adamw, common, frames
from fusestep.kernels.numba.vectors import formats
from fusestep.kernels.tables import ABSENT, BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, INT16

PROCESSORS = [
    ("aarch64-unknown-linux-gnu", "generic", ""),
    ("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+f16c,+avx512f"),
    ("x86_64-unknown-linux-gnu", "x86-64", ""),
]
LOOPS = [
    Loop(adamw, True, (False, FLOAT16, FLOAT64, FLOAT32, FLOAT32)),
    Loop(adamw, True, (True, BFLOAT16, BFLOAT16, INT8, INT8)),
    Loop(adamw, True, (False, BFLOAT16, BFLOAT16, INT16, FLOAT32)),
    Loop(common.cast, False, (FLOAT64, FLOAT16, ABSENT, ABSENT)),
]


def assembly(processor, emit):
    triple, name, features = processor
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 2), "f")
    builder = ir.IRBuilder(function.append_basic_block())
    emit(builder, *function.args)
    builder.ret_void()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(name, features)
    return machine.emit_assembly(llvm.parse_assembly(str(module)))


@pytest.fixture(params=PROCESSORS, ids=lambda processor: processor[1])
def processor(request, monkeypatch):
    for module in (formats, frames):
        monkeypatch.setattr(module, "processor", mock.Mock(return_value=request.param))
    return request.param


@pytest.mark.parametrize("loop", LOOPS, ids=["float16", "compact", "bfloat16", "cast"])
def test_a_loop_fuses_no_multiply_and_calls_nothing_that_numba_may_lack(processor, loop):
    code = assembly(processor, loop.emit)
    assert re.search(r"sqrt|cvt", code)
    assert not re.findall(r"\b(?:v?fn?m(?:add|sub)\w*|fml[as])\b|\b__\w+", code)
