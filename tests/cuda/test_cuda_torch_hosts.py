"""fusestep.torch on CUDA tensors, under a process group and a loss scaler."""

from unittest import mock

import numpy as np
import torch

from fusestep.torch import AdamW, _replica_check


def clipping(gpu, **options):
    """An optimizer whose first moment is the gradient [3, 4] after a clip to a quarter of it."""
    param = torch.nn.Parameter(gpu.put(np.ones(2, np.float32)))
    param.grad = gpu.put(np.float32([3, 4]))
    return AdamW([param], betas=(0, 0), clip_global_norm=1.25, **options), param


def test_a_norm_group_adds_up_with_the_groups_own_back_end(torch_gpu, world_of_one):
    opt, param = clipping(torch_gpu, norm_group="world")
    opt.step()
    assert (opt.last_step.grad_norm, opt.state[param]["exp_avg"].tolist()) == (5, [0.75, 1])


def test_no_step_waits_once_the_replicas_norms_have_matched(torch_gpu, world_of_one):
    opt, param = clipping(torch_gpu)
    # One GPU can hold only one of NCCL's ranks.
    with mock.patch.object(_replica_check, "has_peers", return_value=True):
        opt.step()
        assert torch.distributed.distributed_c10d._get_default_store().check(["fusestep/norms/0/0/0"])
        opt.step()  # loads the kernels of a step that stays on the device
        with torch_gpu.never_waiting():
            opt.step()
    assert (opt.last_step.grad_norm, opt.state[param]["exp_avg"].tolist()) == (5, [0.75, 1])


def test_float16_weights_train_under_a_scaler_and_report_its_skips(torch_gpu):
    param = torch.nn.Parameter(torch_gpu.put(np.ones(5, np.float16)))
    opt, scaler = AdamW([param], betas=(0, 0)), torch.amp.GradScaler(param.device.type, init_scale=2.0**20)
    skips = []
    for factor in (2.0**-30, np.inf, 2.0**-30):
        opt.zero_grad(set_to_none=False)
        scaler.scale(param.float().sum() * factor).backward(), scaler.step(opt), scaler.update()
        skips.append(opt.last_step.skipped)
    assert skips == [False, True, False] and opt.state[param]["exp_avg"].tolist() == [2.0**-30] * 5
