"""Times real Trainer and ZeRO-Offload runs from the end of backward to the end of the step."""

import importlib
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from bench.small_gpt2 import LR, new_batch, new_model
from bench.targets import Target
from bench.trainers import import_transformers
from bench.widening import fast_bfloat16_products
from fusestep._bench.contenders import load_contenders
from fusestep._bench.workloads import MAX_NORM
from fusestep.torch import AdamW

_STEPS_A_TURN = 3
# By name: the default that it races, the target for the speed, and that for the state.
_RACES = {
    "Trainer, float32": ("fused AdamW", 1.3, None),
    "ZeRO-Offload, 8-bit moments": ("DeepSpeedCPUAdam", 1.0, 8 / 3),
}
TARGETS = {
    f"{race}: {key}": Target(f"{race}: {words}", unit, at_least, at_most)
    for race, (default, speed, size) in _RACES.items()
    for key, words, unit, at_least, at_most in (
        ("default time", f"after backward, {default}", " ms", None, None),
        ("our time", "after backward, fusestep", " ms", None, None),
        ("speed", f"speed vs {default}", "x", speed, None),
        ("default state", f"state a parameter, {default}", " bytes", None, None),
        ("our state", "state a parameter, fusestep", " bytes", None, size),
    )
}
# It takes some steps and returns the seconds that each took after backward, and the optimizer.
Turn = Callable[[], tuple[list[float], Any]]


def _trainer_turn(folder: str, fused: bool) -> Turn:
    transformers, marks = import_transformers(), []
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=_STEPS_A_TURN,
        per_device_train_batch_size=1,
        learning_rate=LR,
        lr_scheduler_type="constant",
        max_grad_norm=MAX_NORM,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    )
    rows = [{key: value[0] for key, value in new_batch().items()} for _ in range(_STEPS_A_TURN)]
    trainer = transformers.Trainer(new_model(torch.float32), arguments, train_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.remove_callback(transformers.ProgressCallback)
    if fused:
        importlib.import_module("fusestep.transformers").fuse(trainer)
    backward, clock = trainer.accelerator.backward, transformers.TrainerCallback()

    def timed_backward(loss: torch.Tensor) -> None:
        backward(loss)
        marks.append(time.perf_counter())

    trainer.accelerator.backward = timed_backward
    clock.on_optimizer_step = lambda *_, **__: marks.append(time.perf_counter())
    trainer.add_callback(clock)

    def turn() -> tuple[list[float], Any]:
        marks.clear()
        trainer.train()
        return [end - start for start, end in zip(marks[::2], marks[1::2], strict=True)], trainer.optimizer

    return turn


def _offload_turn(deepspeed: Any, fused: bool) -> Turn:
    model = new_model(torch.bfloat16)
    optimizer = (
        AdamW(model.parameters(), LR, moment_bits=8)
        if fused
        else deepspeed.ops.adam.DeepSpeedCPUAdam(model.parameters(), LR, weight_decay=0.01)
    )
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": MAX_NORM,
        "bf16": {"enabled": True},
        "zero_optimization": {
            "stage": 2,
            "offload_optimizer": {"device": "cpu"},
            "reduce_bucket_size": 10**7,
        },
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def turn() -> tuple[list[float], Any]:
        with fast_bfloat16_products():
            engine.backward(engine(**new_batch()).loss)
        start = time.perf_counter()
        engine.step()
        return [time.perf_counter() - start], optimizer

    return turn


def _race(name: str, turns: dict[str, Turn], rounds: int) -> dict[str, float]:
    """The runs take turns, after one each that allocates the state."""
    rows: dict[str, float] = {}
    seconds: dict[str, list[float]] = {who: [] for who in turns}
    for who, turn in turns.items():
        state = turn()[1].state
        held = (value for entry in state.values() for value in entry.values() if torch.is_tensor(value))
        rows[f"{who} state"] = sum(value.nbytes for value in held) / sum(param.numel() for param in state)
    while len(seconds["our"]) < rounds:
        for who, turn in turns.items():
            seconds[who] += turn()[0]
    rows |= {f"{who} time": 1e3 * statistics.median(its) for who, its in seconds.items()}
    rows["speed"] = rows["default time"] / rows["our time"]
    return {key: rows[key.removeprefix(f"{name}: ")] for key in TARGETS if key.startswith(name)}


def measure(rounds: int) -> dict[str, float]:
    trainer, offload = _RACES
    with tempfile.TemporaryDirectory() as folder:
        turns = {"default": _trainer_turn(folder, False), "our": _trainer_turn(folder, True)}
        rows = _race(trainer, turns, rounds)

        # This checks that DeepSpeed's kernel was built with threads and the best instruction set.
        if missing := load_contenders(["deepspeed"], torch.get_num_threads())[1]:
            raise RuntimeError(f"every peer must race: {missing}")
        deepspeed = importlib.import_module("deepspeed")
        # One rank exchanges nothing, so DeepSpeed need not compile its shared-memory transport.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_RANK="0")
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=0, world_size=1)
        try:
            deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
            turns = {"default": _offload_turn(deepspeed, False), "our": _offload_turn(deepspeed, True)}
            return rows | _race(offload, turns, rounds)
        finally:
            dist.destroy_process_group()
