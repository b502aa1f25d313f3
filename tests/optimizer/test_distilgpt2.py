"""Ten steps on the real distilgpt2 against PyTorch's clip_grad_norm_ and AdamW, element by element.

Both optimizers get the same gradients, those of the model that fusestep trains. With u = 2^-24:

PyTorch clips by c / (n32 + 1e-6), where n32 is summed in float32, and fusestep by c / n. The relative gap d
between the two factors is PyTorch's own, so it is worked out from n32 and a float64 norm, without fusestep.
With both sides' roundings, the clipped gradients differ by at most (d + 6u) |g|.

Each side rounds a term of a moment at most 4 times a step. So after t steps, with r = max d + (6 + 8t) u,
v differs by at most 2r v, and m by r M, where M is the same average of |g|. By Cauchy-Schwarz M <= K sqrt(v),
with K^2 = (1 - b1)^2 / (1 - b2) * sum over k < t of (b1^2 / b2)^k.

An update is then at most S = K lr sqrt(1 - b2^t) / (1 - b1^t), and the two differ by (2r + 16u) S, the 16u
being each side's 8 roundings. Each side also rounds the weight 3 times a step. A moment that fusestep
flushes is below the smallest normal, and beside eps moves an update by less than another u.
"""

import math

import torch

import fusestep as fs
from fusestep.testing._bounds import gamma, roundoff
from fusestep.testing._floats import F32
from support.pretrained import distilgpt2, frugal

STEPS, LR, (BETA1, BETA2), DECAY, MAX_NORM = 10, 1e-3, (0.9, 0.999), 0.1, 1.0
TEXT = (
    "An optimizer step does almost no arithmetic, so its cost is the bytes that it moves. A training loop "
    "unscales the gradients, measures their norm, clips them, updates two moments and the weights, and casts "
    "the weights for the next forward pass. Each of those is usually a pass of its own over memory. Done "
    "together they read every number once and write it once, and the processor spends its time waiting for "
    "the next cache line rather than fetching the same line for a fifth time. The answer should not change."
)
U = roundoff(F32)


def float64_norm(tensors):
    pieces = (piece.double() for x in tensors for piece in x.flatten().split(2**18))
    return math.sqrt(sum(piece.dot(piece).item() for piece in pieces))


def cauchy_schwarz(step):
    return (1 - BETA1) * math.sqrt(sum((BETA1**2 / BETA2) ** k for k in range(step)) / (1 - BETA2))


def assert_close(ours, theirs, bound, name):
    excess = (torch.as_tensor(ours) - theirs).abs_().sub_(bound)
    assert (excess <= 0).all(), f"{name} is beyond its bound by {excess.max()}"


@frugal()
def test_ten_steps_match_pytorch():
    model, tokens = distilgpt2(torch.float32, TEXT)
    params = dict(model.named_parameters())
    twins = {name: p.detach().clone() for name, p in params.items()}
    count = sum(p.numel() for p in params.values())
    opt = fs.AdamW(params, LR, weight_decay=DECAY, clip_global_norm=MAX_NORM)
    peer = torch.optim.AdamW(twins.values(), LR, weight_decay=DECAY, fused=True)

    gap = update_error = travel = 0.0
    for step, batch in enumerate(tokens[:, : 9 * STEPS].chunk(STEPS, dim=1), 1):
        model(batch, labels=batch).loss.backward()
        grads = {name: p.grad for name, p in params.items()}
        norm, result = float64_norm(grads.values()), opt.step(grads)
        assert norm > MAX_NORM
        assert abs(result.grad_norm - norm) <= gamma(count + 2) * norm

        for name, p in params.items():
            twins[name].grad, p.grad = p.grad, None
        norm32 = torch.nn.utils.clip_grad_norm_(twins.values(), MAX_NORM).item()
        peer.step()
        peer.zero_grad()

        gap = max(gap, abs(norm / (norm32 + 1e-6) - 1), abs((norm32 + 1e-6) / norm - 1))
        # Compounds the first-order terms, which takes in the higher ones.
        r = math.expm1(gap + (6 + 8 * step) * U)
        longest = cauchy_schwarz(step) * LR * math.sqrt(1 - BETA2**step) / (1 - BETA1**step)
        update_error += math.expm1(2 * r + 17 * U) * longest
        travel += longest

    assert opt.steps == STEPS
    # The comparison means something only while the bound is a sliver of a single step.
    assert update_error < LR / 20
    m, v = opt.moments()
    flushed = STEPS * torch.finfo(torch.float32).tiny
    for name, twin in twins.items():
        their_m, their_v = peer.state[twin]["exp_avg"], peer.state[twin]["exp_avg_sq"]
        assert_close(v[name], their_v, math.expm1(2 * r) * their_v + flushed, f"v of {name}")
        assert_close(m[name], their_m, r * cauchy_schwarz(STEPS) * (their_v + flushed).sqrt(), f"m of {name}")
        # No weight was ever farther from its end than the updates and the decay can carry it.
        largest = (twin.abs() + travel) / (1 - LR * DECAY) ** STEPS
        assert_close(params[name].detach(), twin, update_error + gamma(6 * STEPS, F32) * largest, name)
