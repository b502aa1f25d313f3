"""Fine-tunes SmolLM2 with stock PyTorch and with each of fusestep's backward modes, and compares them.

    pip install '.[torch]' transformers tqdm
    python examples/finetune_in_backward.py [--steps 10] [--device cuda]

Each way runs in a process of its own, on the same passages of Python's documentation. The weights are
bfloat16. Run it by path: under `python -m`, transformers takes this repository's kernels/ for its own.
"""

import argparse
import contextlib
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from tqdm import trange

import fusestep.torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE, MAX_NORM = 1e-4, 1.0
Step = Callable[[], object]


def stock(model: torch.nn.Module) -> Step:
    """PyTorch's optimizer needs float32 copies, or bfloat16 would round most updates away."""
    params = list(model.parameters())
    masters = [param.detach().float() for param in params]
    optimizer = torch.optim.AdamW(masters, LEARNING_RATE, fused=True)
    for param in params:
        param.grad_dtype = torch.float32

    @torch.no_grad()
    def step() -> None:
        for master, param in zip(masters, params, strict=True):
            master.grad, param.grad = param.grad, None
        torch.nn.utils.clip_grad_norm_(masters, MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        for master, param in zip(masters, params, strict=True):
            param.copy_(master)

    return step


def accumulate_in_backward(model: torch.nn.Module) -> Step:
    """The same training: float32 sums, an exact global clip and float32 masters."""
    optimizer = fusestep.torch.AdamW(model.parameters(), LEARNING_RATE, clip_global_norm=MAX_NORM)
    optimizer.accumulate_in_backward(model)
    return optimizer.step


def step_in_backward(model: torch.nn.Module) -> Step:
    """The least memory. Each tensor is clipped by its own norm, and a step has one backward pass."""
    optimizer = fusestep.torch.AdamW(
        model.parameters(), LEARNING_RATE, clip_tensor_norm=MAX_NORM, master_bits=24, moment_bits=8
    )
    optimizer.step_in_backward(model)
    return optimizer.step


class Outcome(NamedTuple):
    loss_before: float
    loss_after: float
    seconds_a_step: float
    peak_bytes: int


def fine_tune(way: Callable[[torch.nn.Module], Step], options: argparse.Namespace) -> Outcome:
    import transformers

    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    model.to(options.device)
    text = " ".join(word for topic in topics.values() for word in topic.split())
    tokens = transformers.AutoTokenizer.from_pretrained(options.model)(text, verbose=False)["input_ids"]
    passages = torch.tensor(tokens, device=options.device).unfold(0, options.tokens, options.tokens)
    order = torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))
    held_out, training = passages[order[: options.batch]], passages[order[options.batch :]]

    def loss_of(batch: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = model(batch, labels=batch, use_cache=False).loss
        return loss

    with torch.no_grad():
        before = loss_of(held_out).item()
    step, seconds = way(model), []
    for index in (bar := trange(options.steps, desc=way.__name__)):
        batch = training[(index * options.batch + torch.arange(options.batch)) % len(training)]
        start = time.perf_counter()
        torch.autograd.backward(loss := loss_of(batch))
        step()
        bar.set_postfix(loss=loss.item())  # on a GPU this waits for the step
        seconds.append(time.perf_counter() - start)
    on_gpu = passages.is_cuda
    peak = torch.cuda.max_memory_allocated() if on_gpu else 1024 * resource.getrusage(0).ru_maxrss
    with torch.no_grad():
        return Outcome(before, loss_of(held_out).item(), statistics.median(seconds), peak)


def positive(text: str) -> int:
    with contextlib.suppress(ValueError):
        if int(text) > 0:
            return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare stock PyTorch with fusestep's backward modes.")
    parser.add_argument("--steps", type=positive, default=10, help="of each way (default: %(default)s)")
    parser.add_argument("--batch", type=positive, default=2, help="passages a step (default: %(default)s)")
    parser.add_argument("--tokens", type=positive, default=32, help="in a passage (default: %(default)s)")
    parser.add_argument("--model", default=MODEL, help="a name or a folder (default: %(default)s)")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    options = parser.parse_args()

    ways = stock, accumulate_in_backward, step_in_backward
    # A new process for each way keeps their peaks apart. They are forked from one that has done the imports.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "fusestep.torch"])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as processes:
        outcomes = [processes.submit(fine_tune, way, options).result() for way in ways]
    print(f"{'':24}{'held-out loss':>16}{'ms a step':>12}{'peak MiB':>11}")
    for way, (before, after, seconds, peak) in zip(ways, outcomes, strict=True):
        print(f"{way.__name__:24}{before:7.3f} -> {after:5.3f}{1e3 * seconds:12.0f}{peak / 2**20:11.0f}")


if __name__ == "__main__":
    main()
