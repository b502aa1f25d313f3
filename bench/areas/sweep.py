"""Times the one-line change, `fusestep.torch.AdamW` against `fused=True`, over model sizes and thread counts.

Each step follows a backward pass, as in training, so a small model is in the cache and the threads are awake.
"""

import gc
from dataclasses import replace

import torch

import fusestep as fs
from bench.race.avx2 import ISAS, available_isas, on_each_isa
from bench.targets import Target
from fusestep._bench.inputs import StepInputs
from fusestep._bench.runners.fusestep_torch_class import FusestepOptimStep
from fusestep._bench.runners.torch_stock_peer import StockTorchStep
from fusestep._bench.timing import time_interleaved
from fusestep._bench.workloads import StepWorkload, gpt2_shapes

_PLAIN = StepWorkload("plain", (), 28, clipped=False, after_backward=True)
# GPT-2s of 1, 4, 16, 49 and 124 M parameters, after a model of few tensors, which suits PyTorch best.
MODELS = [
    replace(_PLAIN, shapes=shapes)
    for shapes in (
        ((512, 512), (512,)) * 4,
        gpt2_shapes(64, vocabulary=5000),
        gpt2_shapes(128, vocabulary=12000),
        gpt2_shapes(256, vocabulary=25000),
        gpt2_shapes(432),
        gpt2_shapes(),
    )
]
_THREADS = sorted({1, min(2, fs.get_num_threads()), fs.get_num_threads()})
_SHORT_STEP_ELEMENTS = 20_000_000


def _name(model: StepWorkload, threads: int, isa: str) -> str:
    size = f"{model.elements / 1e6:.0f} M parameters in {len(model.shapes)} tensors"
    return f"{size}, {threads} thread{'s' * (threads > 1)}{isa}"


TARGETS = {
    name: Target(f"{name}, speed vs fused=True", "x", at_least=1.0)
    for name in (_name(model, threads, isa) for isa in ISAS for model in MODELS for threads in _THREADS)
}


def measure(rounds: int) -> dict[str, float]:
    ratios = {}
    for model in MODELS:
        inputs = StepInputs(model)
        runners = on_each_isa({"ours": FusestepOptimStep(inputs)}) | {"stock": StockTorchStep(inputs)}
        for threads in _THREADS:
            torch.set_num_threads(threads)
            # Short steps vary more, and more rounds of them cost little.
            timings = time_interleaved(
                runners, rounds * (4 if model.elements < _SHORT_STEP_ELEMENTS else 1), 0
            )
            for isa in available_isas():
                ratios[_name(model, threads, isa)] = timings["stock"].median / timings[f"ours{isa}"].median
        del runners
        gc.collect()
    return {name: ratios[name] for name in TARGETS if name in ratios}
