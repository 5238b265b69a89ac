"""Plain formulas that share no code with rlkern, and ways to compare with them."""

import torch
from torch.nn.functional import logsigmoid
from torch.utils._python_dispatch import TorchDispatchMode


def batch(rows=4, length=7, width=16, vocab=131, dtype=torch.float32, spread=2.0):
    """hidden, weight, targets and a mask with holes, in which every row scores something."""
    hidden = torch.randn(rows, length, width).to(dtype).requires_grad_()
    weight = (torch.randn(vocab, width) * spread / width**0.5).to(dtype).requires_grad_()
    mask = torch.rand(rows, length) > 0.3
    mask[:, 0] = True
    return hidden, weight, torch.randint(vocab, (rows, length)), mask


def budget(rows, weight, itemsize=4):
    """A memory budget that holds exactly this many rows, while they are fewer than V / 16."""
    vocab = len(weight)
    return rows * itemsize * (vocab + -vocab % 64 + 16)


def doubles(*tensors):
    return [t.detach().double().requires_grad_() for t in tensors]


def logit_scores(logits, targets, mask=None):
    mask = (targets != -100) if mask is None else mask & (targets != -100)
    logprobs = logits.log_softmax(-1)
    entropy = -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)
    chosen_logprobs = logprobs.gather(-1, targets.clamp(min=0)[..., None])[..., 0]
    return chosen_logprobs.where(mask, 0), entropy.where(mask, 0)


def scores(
    hidden, weight, targets, mask=None, bias=None, logit_scale=1.0, softcap=None, temperature=1.0
):
    logits = torch.nn.functional.linear(hidden, weight, bias)
    logits = (logits if logits.dtype == torch.float64 else logits.float()) * logit_scale
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    return logit_scores(logits / temperature, targets, mask)


def grpo(logp, entropy, mask, advantages, old_logprobs=None, ref_logprobs=None, weights=None, **o):
    kind, low = o.get("loss_type", "dapo"), o.get("epsilon", 0.2)
    a = advantages if advantages.dim() == 2 else advantages[:, None]
    log_ratio = logp - (logp.detach() if old_logprobs is None else old_logprobs)
    if o.get("importance_sampling_level") == "sequence":
        log_ratio = ((log_ratio * mask).sum(1) / mask.sum(1))[:, None]
    ratio = log_ratio.exp()
    if kind == "cispo":
        loss = -ratio.detach().clamp(max=o.get("epsilon_high", 5.0)) * a * logp
    elif kind == "sapo":
        tau = torch.where(
            a > 0, o.get("sapo_temperature_pos", 1.0), o.get("sapo_temperature_neg", 1.05)
        )
        loss = -a * 4 / tau * torch.sigmoid(tau * (ratio - 1))
    else:
        loss = -torch.min(ratio * a, ratio.clamp(1 - low, 1 + o.get("epsilon_high", low)) * a)
        if "dual_clip" in o:
            loss = torch.where(a < 0, torch.min(loss, -a * o["dual_clip"]), loss)
    if weights is not None:
        loss = loss * weights
    if ref_logprobs is not None:
        kl = (ref_logprobs - logp).exp() - (ref_logprobs - logp) - 1
        loss = loss + o.get("beta", 0) * kl * (ratio if o.get("use_bias_correction_kl") else 1)
    loss = (loss - o.get("entropy_coef", 0) * entropy) * mask
    if kind in ("grpo", "sapo"):
        return (loss.sum(1) / mask.sum(1)).sum() / o.get("normalizer", len(mask))
    if kind == "dr_grpo":
        return loss.sum() / (o.get("normalizer", len(mask)) * o["max_length"])
    return loss.sum() / o.get("normalizer", mask.sum())


def grpo_step(hidden, weight, targets, mask, advantages, **head):
    """Log-probs and both gradients of on-policy GRPO, in the dtype of the inputs."""
    logprobs, entropy = scores(hidden, weight, targets, mask, **head)
    loss = grpo(logprobs, entropy, mask, advantages)
    return [logprobs, *torch.autograd.grad(loss, [hidden, weight])]


def dpo(logp, mask, ref, weights=None, margins=None, **o):
    kind, beta, flip = (
        o.get("loss_type", "sigmoid"),
        o.get("beta", 0.1),
        o.get("label_smoothing", 0),
    )
    pairs, total = len(logp) // 2, 0
    for i in range(pairs):
        rows = (i, i + pairs)
        lengths = [int(mask[row].sum()) for row in rows]
        ratios = []
        for row, length in zip(rows, lengths, strict=True):
            if ref.dim() == 1:
                ratio = logp[row].sum() - ref[row]
            else:
                each = (logp[row] - ref[row])[mask[row]]
                ratio = (
                    each[: min(lengths)].sum() + o.get("ld_alpha", 1) * each[min(lengths) :].sum()
                )
            ratios.append(ratio / length if o.get("length_normalize") else ratio)
        chosen, rejected = ratios
        z = beta * (chosen - rejected) - o.get("length_penalty", 0) * (lengths[0] - lengths[1])
        z = z if margins is None else z - margins[i]
        loss = {
            "sigmoid": -(1 - flip) * logsigmoid(z) - flip * logsigmoid(-z),
            "robust": (-(1 - flip) * logsigmoid(z) + flip * logsigmoid(-z)) / (1 - 2 * flip),
            "hinge": (1 - z).clamp(min=0),
            "ipo": (z / beta - 1 / (2 * beta)) ** 2,
            "apo_zero": 1 - torch.sigmoid(beta * chosen) + torch.sigmoid(beta * rejected),
            "apo_down": torch.sigmoid(beta * chosen) + 1 - torch.sigmoid(z),
        }[kind]
        loss = loss - o.get("sft_weight", 0) * logp[i].sum() / lengths[0]
        total = total + loss * (1 if weights is None else weights[i])
    return total / o.get("normalizer", pairs)


def error(actual, exact):
    return ((actual.double() - exact).norm() / exact.norm().clamp(min=1e-300)).item()


def assert_near(actual, exact, tolerance=1e-4):
    """Each tensor is within `tolerance` of its float64 twin, relative to the twin's norm."""
    for i, (ours, theirs) in enumerate(zip(actual, exact, strict=True)):
        assert ours.shape == theirs.shape
        assert error(ours, theirs) <= tolerance, f"tensor {i}"


def with_grads(value, leaves, upstream=None):
    return [value.detach(), *torch.autograd.grad(value, leaves, upstream, retain_graph=True)]


class Watch(TorchDispatchMode):
    """Records matmuls' multiply-adds, the sizes of new tensors and host reads."""

    def __init__(self):
        super().__init__()
        self.work, self.sizes, self.names = 0, [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name, result = func.overloadpacket.__name__, func(*args, **kwargs)
        self.names.append(name)
        if name.rstrip("_") in ("mm", "addmm", "bmm"):
            a, b = args[1:3] if name.startswith("addmm") else args[:2]
            self.work += a.numel() * b.shape[-1]
        if isinstance(result, torch.Tensor) and not func.is_view and not func._schema.is_mutable:
            self.sizes.append(result.numel() * result.itemsize)
        return result
