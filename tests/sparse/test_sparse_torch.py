"""Embeddings under the PyTorch class."""

import copy

import pytest
import torch

import fusestep as fs
from fusestep.torch import AdamW, Optimizer


def model(sparse, kind=torch.nn.Embedding, dtype=torch.float32):
    torch.manual_seed(0)
    options = {"padding_idx": 0} if kind is torch.nn.Embedding else {"mode": "sum"}
    return torch.nn.Sequential(kind(20, 32, sparse=sparse, **options), torch.nn.Linear(32, 1)).to(dtype)


def backward(net, ids, scale=1):
    (net(torch.tensor(ids)).float().square().sum() * scale).backward()


# No batch has an id more than twice, so that the dense backward's order of addition cannot matter.
BATCHES = [[[3, 7], [7, 11]], [[0, 0], [0, 0]], [[11, 2], [19, 3]]]


def train(net, opt, batches=BATCHES):
    for ids in batches:
        opt.zero_grad()
        backward(net, ids)
        opt.step()
    return net[0].weight


@pytest.mark.parametrize("kind", [torch.nn.Embedding, torch.nn.EmbeddingBag])
def test_the_default_trains_as_with_a_dense_embedding(kind):
    batches = BATCHES[::2] if kind is torch.nn.EmbeddingBag else BATCHES
    nets = model(True, kind), model(False, kind)
    for net in nets:
        train(net, AdamW(net.parameters(), 0.1, clip_global_norm=0.5), batches)
    assert nets[0][0].weight.grad.is_sparse
    assert all(map(torch.equal, *(net.parameters() for net in nets)))


def test_lazy_rows_without_decay_train_as_sparse_adam_does():
    """SparseAdam adds eps before the bias correction, so eps is too small here to matter."""
    ours, theirs = model(True, dtype=torch.float64), model(True, dtype=torch.float64)
    train(ours, AdamW(ours[0].parameters(), 0.1, eps=1e-30, weight_decay=0, lazy_rows=True))
    peer = torch.optim.SparseAdam(theirs[0].parameters(), 0.1, eps=1e-30)
    train(theirs, peer)
    # Each of three steps has about ten roundings, of numbers below 4.
    torch.testing.assert_close(ours[0].weight, theirs[0].weight, rtol=0, atol=30 * 4 * 2.0**-53)

    resumed = AdamW(ours[0].parameters(), lazy_rows=True, weight_decay=0)
    resumed.load_state_dict(copy.deepcopy(peer.state_dict()))
    torch.testing.assert_close(train(ours, resumed), train(theirs, peer), rtol=0, atol=60 * 4 * 2.0**-53)


def moved_rows(net, opt):
    before = net[0].weight.detach().clone()
    return (train(net, opt, BATCHES[:1]) != before).any(dim=1).nonzero().ravel().tolist()


@pytest.mark.parametrize("bits", [{}, {"master_bits": 24, "moment_bits": 8}], ids=str)
def test_a_group_may_be_lazy_and_may_change_its_mind(bits):
    net = model(True, dtype=torch.bfloat16)
    groups = [{"params": net[0].parameters(), "lazy_rows": True}, {"params": net[1].parameters()}]
    opt = AdamW(groups, 0.1, weight_decay=1, **bits)
    assert moved_rows(net, opt) == moved_rows(net, opt) == [3, 7, 11]
    opt.param_groups[0]["lazy_rows"] = False
    assert moved_rows(net, opt) == list(range(1, 20))


def test_the_key_exists_only_while_it_is_on_and_survives_a_load():
    net = model(True)
    plain = AdamW(net.parameters(), 0.1)
    train(net, plain)
    assert "lazy_rows" not in plain.state_dict()["param_groups"][0]
    for opt in (
        AdamW(net.parameters(), lazy_rows=True),
        AdamW([{"params": net.parameters(), "lazy_rows": True}]),
    ):
        opt.load_state_dict(copy.deepcopy(plain.state_dict()))
        assert moved_rows(net, opt) == [3, 7, 11]
    plain.load_state_dict(opt.state_dict())
    assert moved_rows(net, plain) == [3, 7, 11]
    with pytest.raises(TypeError, match="lazy_rows"):
        AdamW(net.parameters(), lazy_rows="no")


def test_a_step_only_reads_the_gradient_and_advances_the_table_s_version():
    net = model(True)
    opt, weight = AdamW(net.parameters(), clip_global_norm=1e-3, lazy_rows=True), net[0].weight
    backward(net, BATCHES[0]), backward(net, BATCHES[2])
    before, version = weight.grad.clone(), weight._version
    opt.step()
    assert torch.equal(weight.grad._values(), before._values())
    assert weight._version > version
    assert opt.last_step.tensor_norms[weight] == pytest.approx(
        before.to_dense().double().norm().item(), 1e-14
    )
    opt.zero_grad(set_to_none=False)
    before = weight.detach().clone()
    opt.step()
    assert torch.equal(weight, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_grad_scaler_unscales_and_skips_sparse_gradients(dtype):
    scaled, plain = model(True, dtype=dtype), model(True, dtype=dtype)
    opt, scaler = AdamW(scaled.parameters(), 0.1, lazy_rows=True), torch.amp.GradScaler("cpu", 4.0)
    for factor in (float("inf"), 1):
        opt.zero_grad()
        scaler.scale(scaled(torch.tensor([3, 7])).float().sum() * factor).backward()
        scaler.step(opt)
        scaler.update()
    plain(torch.tensor([3, 7])).float().sum().backward()
    AdamW(plain.parameters(), 0.1, lazy_rows=True).step()
    assert all(map(torch.equal, scaled.parameters(), plain.parameters()))


def lazy_optimizer(net, **clip):
    return AdamW(net.parameters(), 0.1, lazy_rows=True, **(clip or {"clip_global_norm": 0.5}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sums_made_in_backward_stay_sparse_and_have_the_bits_of_accumulate(dtype):
    net, twin = model(True, dtype=dtype), model(True, dtype=dtype)
    opt, expected = (
        lazy_optimizer(net),
        fs.AdamW(list(twin.parameters()), 0.1, clip_global_norm=0.5, lazy_rows=True),
    )
    opt.accumulate_in_backward(net)
    backward(net, [[15]])
    net.zero_grad()
    # The second step's sum turns dense in its middle, and the third's is sparse again.
    for step in range(3):
        for place, ids in enumerate(BATCHES):
            net[0].sparse = twin[0].sparse = (step, place) != (1, 1)
            backward(net, ids), backward(twin, ids)
            expected.accumulate([param.grad for param in twin.parameters()])
            twin.zero_grad()
        assert opt.state_dict()["state"][0]["sum"].is_sparse == (step != 1)
        before = net[0].weight[15].clone()
        opt.step()
        assert opt.last_step.grad_norm == expected.step().grad_norm
        assert all(map(torch.equal, net.parameters(), twin.parameters()))
        assert step == 1 or torch.equal(net[0].weight[15], before)


def test_a_pending_sparse_sum_is_saved_and_resumed(tmp_path):
    net, twin = model(True), model(True)
    opt, resumed = lazy_optimizer(net), lazy_optimizer(twin)
    with opt.accumulate_in_backward(net):
        backward(net, BATCHES[0]), backward(net, BATCHES[2])
        torch.save(opt.state_dict(), tmp_path / "state")
        resumed.load_state_dict(torch.load(tmp_path / "state"))
        opt.step(), resumed.step()
    assert all(map(torch.equal, net.parameters(), twin.parameters()))
    assert (twin[0].weight != model(True)[0].weight).any(dim=1).sum() == 5


def test_a_sparse_gradient_is_stepped_in_backward():
    net, twin = model(True), model(True)
    opt = lazy_optimizer(net, clip_tensor_norm=0.5)
    with opt.step_in_backward(net):
        train(net, opt)
    train(twin, lazy_optimizer(twin, clip_tensor_norm=0.5))
    assert all(map(torch.equal, net.parameters(), twin.parameters()))


def test_another_rule_has_lazy_rows():
    """Adagrad without decay leaves a row with no gradient alone, so its two modes must agree."""
    net, twin = model(True), model(False)
    train(net, Optimizer(net.parameters(), fs.rules.adagrad, 0.1, lazy_rows=True))
    train(twin, Optimizer(twin.parameters(), fs.rules.adagrad, 0.1))
    assert all(map(torch.equal, net.parameters(), twin.parameters()))
