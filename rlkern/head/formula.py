"""A built-in objective as data, so that it can be passed through an operator."""

import ast
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NamedTuple

from torch import Tensor

from rlkern.kernels import losses
from rlkern.objectives.policy import PolicyBatch, PolicySettings, policy_loss
from rlkern.objectives.preference import PreferenceBatch, PreferenceSettings, preference_loss


class Formula(NamedTuple):
    settings: Any  # PolicySettings or PreferenceSettings
    batch: Any  # the matching batch
    backend: str

    def evaluate(
        self, logprobs: Tensor, entropy: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        own = losses.select(self.backend, logprobs.device, logprobs.dtype)
        if isinstance(self.settings, PolicySettings):
            return policy_loss(logprobs, entropy, self.batch, self.settings, own.token_terms)
        return preference_loss(logprobs, entropy, self.batch, self.settings, own.pair_terms)

    def describe(self) -> str:
        from torch.fx.experimental.symbolic_shapes import guard_scalar  # it loads sympy

        values = [getattr(self.settings, field.name) for field in fields(self.settings)]
        # Once a setting has changed, the compiler makes it symbolic; this fixes it again.
        values = [v if v is None or isinstance(v, str) else guard_scalar(v) for v in values]
        return str((isinstance(self.settings, PolicySettings), *values))

    @staticmethod
    def rebuild(description: str, tensors: Sequence[Any], backend: str) -> "Formula":
        is_policy, *values = ast.literal_eval(description)
        if is_policy:
            return Formula(PolicySettings(*values), PolicyBatch(*tensors), backend)
        return Formula(PreferenceSettings(*values), PreferenceBatch(*tensors), backend)
