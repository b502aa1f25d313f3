"""The AdamW configurations and error cases that PyTorch ships for its own tests."""

import copy
import warnings

import pytest
import torch
from hypothesis import settings

from fusestep.torch import AdamW
from pytorch.oracle import FLOATS, checked_step, contents, ones, parameters, train, trained

# By the start of PyTorch's message. These settings choose among implementations that we do not have, or mix
# kinds of numbers, which does us no harm.
ACCEPTED = (
    "lr as a Tensor is not supported",
    r"betas\[0\] as a Tensor is not supported",
    "betas must be either both",
    "`fused` and `foreach`",
)
# Likewise by the start of PyTorch's message, the errors that we word differently.
REWORDED = {
    "Invalid learning rate": "lr must",
    "Tensor lr must be 1-element": "lr must be one number",
    "Invalid beta": r"betas\[0\] must",
    "Invalid weight_decay": "weight_decay must",
    "`fused` does not support `differentiable`": "differentiable=True",
}
# What each device's list holds is only keywords, so all of them run here on the CPU.
DEVICES = ("cpu", "cuda", "mps")


def _catalogue():
    # The import loads a Hypothesis profile of PyTorch's, which would rule every other test too.
    settings.register_profile("ours", settings.default)
    from torch.testing._internal import common_optimizers

    settings.load_profile("ours")
    return common_optimizers


CATALOGUE = _catalogue()
(INFO,) = (info for info in CATALOGUE.optim_db if info.optim_cls is torch.optim.AdamW)


def configurations_of(info):
    found = {}
    for device in DEVICES:
        cases = CATALOGUE._get_optim_inputs_including_global_cliquey_kwargs(device, torch.float32, info)
        found |= {str(x.kwargs): x.kwargs for x in (*info.optim_inputs_func(device, torch.float16), *cases)}
    return found


def errors_of(info):
    # The accelerator's cases make a tensor on their device, which this machine may lack.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CATALOGUE, "CUDA_CONFIG_GPUS", ["cpu"])
        return info.optim_error_inputs_func("cpu", torch.float32)


CONFIGURATIONS = configurations_of(INFO)
SUPPORTED = [name for name, kwargs in CONFIGURATIONS.items() if not kwargs.get("differentiable")]
ERRORS = errors_of(INFO)


def test_the_catalogue_holds_the_cases_that_only_accelerators_run():
    tensor_betas = [k for k in CONFIGURATIONS.values() if torch.is_tensor(k.get("betas", [0])[0])]
    assert {flag for k in tensor_betas for flag in k if k[flag] is True} >= {"capturable", "fused", "foreach"}
    assert any("`fused` and `foreach`" in case.error_regex for case in ERRORS)


@pytest.mark.parametrize("name", SUPPORTED)
def test_a_configuration_steps_as_in_pytorch(name):
    params = [param for dtype in FLOATS for param in parameters(dtype, [(5, 7)])]
    kwargs = copy.deepcopy(CONFIGURATIONS[name])
    opt, peer = AdamW(params, **kwargs), torch.optim.AdamW(params, **kwargs)
    assert contents(opt.param_groups[0]).items() >= contents(peer.param_groups[0]).items()
    train(opt, range(3), checked_step)
    assert contents(kwargs) == contents(CONFIGURATIONS[name])


@pytest.mark.parametrize("name", SUPPORTED)
def test_a_configuration_is_restored_from_a_state_dict(name):
    opt, _ = trained(**copy.deepcopy(CONFIGURATIONS[name]))
    resumed = AdamW(copy.deepcopy(opt.param_groups[0]["params"]))
    resumed.load_state_dict(opt.state_dict())
    assert contents(train(resumed, [5])) == contents(train(opt, [5]))


@pytest.mark.parametrize("name", sorted(CONFIGURATIONS.keys() - SUPPORTED))
def test_a_differentiable_configuration_is_refused(name):
    with pytest.raises(ValueError, match="differentiable"):
        AdamW([ones()], **CONFIGURATIONS[name])


@pytest.mark.parametrize("case", ERRORS, ids=lambda case: case.optimizer_error_input.desc)
def test_an_error_case_is_refused_as_in_pytorch_or_steps_rightly(case):
    assert case.error_on is CATALOGUE.OptimizerErrorEnum.CONSTRUCTION_ERROR
    given = case.optimizer_error_input
    if case.error_regex.startswith(ACCEPTED):
        checked_step(AdamW([ones()], **given.kwargs))
        return
    ours = [(ValueError, text) for start, text in REWORDED.items() if case.error_regex.startswith(start)]
    error, text = ours[0] if ours else (case.error_type, case.error_regex)
    with warnings.catch_warnings(action="error"), pytest.raises(error, match=text):
        AdamW([ones()] if given.params is None else given.params, **given.kwargs)


@pytest.mark.parametrize("makers", INFO.scheduler_inputs)
def test_the_catalogues_schedulers_are_followed(makers):
    opt = AdamW(parameters())
    schedulers = [make(opt) for make in makers]
    for seed in range(13):
        train(opt, [seed], checked_step)
        for scheduler in schedulers:
            scheduler.step(*[1.0] * isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau))
    assert opt.param_groups[0]["lr"] < opt.defaults["lr"]
