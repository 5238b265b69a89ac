"""Helpers for the tests of samplers."""

from collections import defaultdict

import torch

from rlkern.rollout.row import Row
from rlkern.rollout.sampler import Request, Sampling

PROMPTS = [(3, 4, 5, 6, 7), (8, 9), (3, 4, 5, 6, 7), (10,), (3, 4, 9), (8, 9), (3, 4, 5, 6, 7)]


def converse(sampler, prompts, tokens, settings=Sampling(), turns=1):  # noqa: B008
    """Each row's (request, completion) pairs. A turn joins the batch as the one before it ends."""
    done = defaultdict(list)
    asked = {row: Request(prompt, tokens + row % 3, row) for row, prompt in enumerate(prompts)}
    new = dict(asked)
    with sampler.loaded():
        while ended := sampler.advance(new, settings):
            new = {}
            for row, completion in ended.items():
                done[row].append((asked[row], completion))
                if len(done[row]) <= row % turns:
                    context = asked[row].prompt + completion.tokens + (14, 15)[: 1 + row % 2]
                    asked[row] = new[row] = Request(context, tokens, 100 * len(done[row]) + row)
    return [done[row] for row in range(len(prompts))]


def tokens_of(rows):
    return [[completion.tokens for _, completion in turns] for turns in rows]


@torch.no_grad()
def assert_matches(model, rows, tolerance=1e-4):
    """Each sampled log-prob is the model's own, for the tokens before it alone."""
    by_token = "longrope" in str(model.config)  # there a later token changes the earlier ones
    for request, completion in (turn for turns in rows for turn in turns):
        ids = torch.tensor([request.prompt + completion.tokens], device=model.device)
        ends = range(len(request.prompt), ids.shape[1])
        if by_token:
            logits = torch.stack([model(ids[:, :n], use_cache=False).logits[0, -1] for n in ends])
        else:
            logits = model(ids, use_cache=False).logits[0, ends[0] - 1 : -1]
        exact = logits.log_softmax(1)[range(len(ends)), completion.tokens].cpu()
        torch.testing.assert_close(torch.tensor(completion.logprobs), exact, rtol=0, atol=tolerance)


def scripted(monkeypatch, *completions):
    """Makes the built-in engine's request number i say completions[i], until the row ends."""

    def extend(row, tokens, logprobs, source, stock=Row.extend):
        if hasattr(source, "tokenizer"):  # not in the engine's opening check
            tokens = completions[row.key][len(row.tokens) :][: len(tokens)]
        return stock(row, tokens, logprobs[: len(tokens)], source)

    monkeypatch.setattr(Row, "extend", extend)
