"""Module forms of the losses. They only hold settings."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Any, ClassVar

from torch import nn

from rlkern.objectives.settings import PolicySettings, PreferenceSettings
from rlkern.ops.losses import LossOutput, dpo_loss, grpo_loss


class _Loss(nn.Module):
    function: ClassVar[Callable[..., LossOutput]]
    formula: ClassVar[type[PolicySettings] | type[PreferenceSettings]]

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        # A misspelt or invalid setting fails here, not at the first step.
        inspect.signature(type(self).function).bind_partial(**settings)
        known = {field.name for field in fields(self.formula)}
        self.formula(**{name: value for name, value in settings.items() if name in known})
        self.settings = settings

    def forward(self, *tensors: Any, **options: Any) -> LossOutput:
        return type(self).function(*tensors, **{**self.settings, **options})

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.settings.items())


class GRPOLoss(_Loss):
    """`grpo_loss` with some keywords fixed. Keywords given to a call take precedence."""

    function = staticmethod(grpo_loss)
    formula = PolicySettings


class DPOLoss(_Loss):
    """`dpo_loss` with some keywords fixed. Keywords given to a call take precedence."""

    function = staticmethod(dpo_loss)
    formula = PreferenceSettings
