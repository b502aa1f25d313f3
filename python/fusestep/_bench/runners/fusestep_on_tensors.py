"""fusestep on PyTorch tensors, through its public API alone."""

from dataclasses import replace
from typing import Any

import torch

import fusestep as fs
from fusestep._bench.inputs import Array
from fusestep._bench.runner import Contender
from fusestep._bench.runners import fusestep_numpy
from fusestep._bench.runners.torch_arrays import to_array, to_tensor
from fusestep._bench.runners.torch_peer import TorchCast


class FusestepTorchStep(fusestep_numpy.FusestepStep):
    def copy_in(self, array: Array) -> Any:
        return to_tensor(array)

    def copy_out(self, tensor: Any) -> Array:
        return to_array(tensor)


class FusestepTorchCast(TorchCast):
    def run(self) -> None:
        fs.cast(self.source, self.out.dtype, out=self.out)


def load(threads: int) -> Contender:
    torch.set_num_threads(threads)
    return replace(fusestep_numpy.load(threads), step_runner=FusestepTorchStep, cast_runner=FusestepTorchCast)
