"""Trains a small bfloat16 network with FSDP2 on the CPU, clipped by the norm over all ranks.

    GLOO_SOCKET_IFNAME=lo torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --local-addr 127.0.0.1 \\
        examples/train_with_fsdp2.py --steps 40 --checkpoint build/fsdp2

Run it again with more steps, on any number of processes, and it resumes from the checkpoint.
"""

import argparse
import datetime
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fusestep.torch

FEATURES, WIDTH, BATCH = 8, 64, 96


def make_model() -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(FEATURES, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, 1)
    )
    # The optimizer keeps what bfloat16 rounds away, so no float32 copy of the weights is needed.
    model.to(torch.bfloat16)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model:
        if isinstance(layer, nn.Linear):
            fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


def batch(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's share of data that depends on the step alone, so that a resumed run sees the same."""
    inputs = torch.randn(BATCH, FEATURES, generator=torch.Generator().manual_seed(step))
    inputs = inputs[dist.get_rank() :: dist.get_world_size()]
    return inputs.to(torch.bfloat16), inputs.sin().sum(1, keepdim=True)


def save_checkpoint(folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer, steps: int) -> None:
    weights, state = get_state_dict(model, optimizer)
    save({"model": weights, "optimizer": state, "steps": torch.tensor(steps)}, checkpoint_id=folder)


def load_checkpoint(folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Returns the number of steps taken so far."""
    weights, state = get_state_dict(model, optimizer)
    steps = torch.tensor(0)
    load({"model": weights, "optimizer": state, "steps": steps}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    return int(steps)


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def train(steps: int, folder: Path | None) -> None:
    model = make_model()
    # The clip is part of the step, at the price of one scalar all-reduce.
    optimizer = fusestep.torch.AdamW(model.parameters(), lr=3e-3, clip_global_norm=1.0)
    done = 0
    if folder is not None and (folder / ".metadata").exists():
        done = load_checkpoint(folder, model, optimizer)
        report(f"resumed after step {done}")

    for step in range(done + 1, steps + 1):
        inputs, targets = batch(step)
        loss = nn.functional.mse_loss(model(inputs).float(), targets)
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        if (step == 1 or step % 10 == 0) and (result := optimizer.last_step):
            mean = loss.detach() / dist.get_world_size()
            dist.all_reduce(mean)
            report(f"step {step}: loss {mean:.4f}, gradient norm {result.grad_norm:.4f}")

    if folder is not None and steps > done:
        save_checkpoint(folder, model, optimizer, steps)
        report(f"saved step {steps} in {folder}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=40, help="in all, with those of the checkpoint")
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from and to save in")
    arguments = parser.parse_args()
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    try:
        train(arguments.steps, arguments.checkpoint)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
