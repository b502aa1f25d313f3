"""torchao's tensor subclasses that wrap one plain tensor train as with PyTorch's class."""

import pytest
import torch
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.prototype import quantized_training
from torchao.quantization import quantize_

from fusestep.torch import AdamW


def float8(model):
    convert_to_float8_training(
        model, config=Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    )


def int8_mixed_precision(model):
    quantize_(model, quantized_training.int8_mixed_precision_training())


def with_gradients(convert):
    torch.manual_seed(0)
    convert(model := torch.nn.Sequential(torch.nn.Linear(32, 32, bias=False)))
    assert type(model[0].weight.data) is not torch.Tensor
    model(torch.randn(32, 32)).square().sum().backward()
    return model


@pytest.mark.parametrize("convert", [float8, int8_mixed_precision])
def test_a_wrapped_weight_trains_and_resumes_as_in_pytorch(convert):
    weights = []
    for kind in (torch.optim.AdamW, AdamW):
        model = with_gradients(convert)
        (first := kind(model.parameters(), lr=0.01)).step()
        (second := kind(model.parameters())).load_state_dict(first.state_dict())
        second.step()
        weights.append(torch.empty(32, 32).copy_(model[0].weight.detach()))
    # Each side rounds a weight below 1/4 twice in each of two steps, and an update of 0.01 about ten times.
    torch.testing.assert_close(*weights, rtol=0, atol=2 * (4 * 2**-27 + 20 * 0.01 * 2**-24))


def test_a_quantized_weight_is_refused():
    model = with_gradients(
        lambda model: quantize_(model, quantized_training.int8_weight_only_quantized_training())
    )
    with pytest.raises(TypeError, match="parameter 0"):
        AdamW(model.parameters()).step()
