"""A built-in objective as data, so that it can be passed through an operator."""

import ast
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NamedTuple

from torch import Tensor

from rlkern.kernels import losses
from rlkern.objectives.policy import PolicyBatch, policy_loss
from rlkern.objectives.preference import PreferenceBatch, preference_loss
from rlkern.objectives.settings import PolicySettings, PreferenceSettings
from rlkern.objectives.supervised import SupervisedBatch, supervised_loss

_TYPES: dict[str, tuple[type, type]] = {
    "policy": (PolicySettings, PolicyBatch),
    "preference": (PreferenceSettings, PreferenceBatch),
    "supervised": (type(None), SupervisedBatch),
}


class Formula(NamedTuple):
    kind: str
    settings: Any  # this and `batch` have the types that `_TYPES` gives for `kind`
    batch: Any
    backend: str

    def evaluate(
        self, logprobs: Tensor, entropy: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        if self.kind == "supervised":
            return supervised_loss(logprobs, entropy, self.batch)
        kernels = losses.select(self.backend, logprobs.device, logprobs.dtype)
        if self.kind == "policy":
            return policy_loss(logprobs, entropy, self.batch, self.settings, kernels.token_terms)
        return preference_loss(logprobs, entropy, self.batch, self.settings, kernels.pair_terms)

    def describe(self) -> str:
        from torch.fx.experimental.symbolic_shapes import guard_scalar  # it loads sympy

        known = () if self.settings is None else fields(self.settings)
        values = [getattr(self.settings, field.name) for field in known]
        # Once a setting has changed, the compiler makes it symbolic; this fixes it again.
        values = [v if v is None or isinstance(v, str) else guard_scalar(v) for v in values]
        return str((self.kind, *values))

    @staticmethod
    def rebuild(description: str, tensors: Sequence[Any], backend: str) -> "Formula":
        kind, *values = ast.literal_eval(description)
        settings_type, batch_type = _TYPES[kind]
        return Formula(kind, settings_type(*values), batch_type(*tensors), backend)
