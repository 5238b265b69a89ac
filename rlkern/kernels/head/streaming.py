"""Whether `token_logprobs` streams its logits (see `triton_rows`), and the trial that decides."""

from functools import cache, partial

import torch
from torch import Tensor

from rlkern.kernels import head, trials
from rlkern.kernels.head import reference, routes
from rlkern.kernels.head.contract import Transform
from rlkern.kernels.tensors import score_dtype


def target_logits(logits: Tensor, targets: Tensor) -> Tensor:
    ids = targets.clamp(0, logits.shape[-1] - 1).view(*logits.shape[:-1], 1)
    return logits.gather(-1, ids).flatten().to(score_dtype(logits.dtype)).contiguous()


@cache  # so another process's tuning changes nothing here
def chosen(device: torch.device, dtype: torch.dtype, vocab: int) -> bool:
    tunable, name = device.type == "cuda" and not routes.tuning_is_off(), str(dtype).split(".")[1]
    return tunable and not trials.verdict(objection, device, name, vocab, seconds=0)


def objection(device: torch.device, dtype_name: str, vocab: int) -> str | None:
    from rlkern.kernels.head.triton_rows import score

    torch.manual_seed(0)
    count, dtype = 4096 if device.type == "cuda" else 12, getattr(torch, dtype_name)
    # An odd stride gives rows of every alignment, with NaN between them.
    padded = torch.empty(count, (vocab | 1) + 2, dtype=dtype, device=device)
    targets, transform = torch.randint(vocab, (count,), device=device), Transform(0.0, 1.25)
    targets[0], targets[-1] = 0, vocab - 1
    for first in (1, 0):  # an unaligned tensor gets a binary of its own
        logits = padded.fill_(torch.nan)[:, first : first + vocab].normal_(0, 3)
        logits[:4] *= 30  # these overflow a plain exponential
        for rows in (logits, logits.contiguous()):  # and so may a stride
            given = rows, targets, target_logits(rows, targets), transform
            streamed = partial(score, rows, targets, None, transform)
            if not streamed().allclose(reference.score(*given), rtol=1e-5, atol=1e-4):
                return "its results are wrong on this device"
    untuned = head.select_rows("auto", device, dtype).score
    return trials.no_gain(device, streamed, partial(untuned, *given))
