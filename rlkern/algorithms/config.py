"""The settings of each algorithm. This module loads no torch, so that `--help` is quick."""

from dataclasses import dataclass
from typing import Any

from rlkern.objectives.settings import (
    POLICY_LOSSES,
    PREFERENCE_LOSSES,
    SAPO_TEMPERATURES,
    SCALES,
    PolicySettings,
    PreferenceSettings,
)
from rlkern.options import (
    InputError,
    check_choice,
    check_count,
    check_number,
    imported,
    option,
    refuse_unused,
)
from rlkern.train.config import GroupConfig, Settings, StageConfig, picked

MATH = "math"  # the built-in check of a row's answer


@dataclass(frozen=True)
class TurnConfig(Settings):
    """The limits of an episode, and the weights of its rewards."""

    max_turns: int = option(8, "turns that get a reply from tools or the environment")
    max_tool_tokens: int = option(2048, "a tool's result is cut to this")
    reward_weights: tuple[float, ...] = option((), "one for each reward; without it, 1 each")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("max_turns", "max_tool_tokens"):
            check_count(name, getattr(self, name))


@dataclass(frozen=True)
class TaskConfig(TurnConfig, GroupConfig, StageConfig):
    pass


@dataclass(frozen=True)
class TaskOptions(Settings):
    """How the command line names a task's functions."""

    reward: tuple[str, ...] = option((), f"module:function, or {MATH} (the default); may repeat")
    tools: tuple[str, ...] = option((), "module:function for each tool that the model may call")
    env: str | None = option(None, "module:Class for an rlkern.Env")

    def task(self) -> dict[str, Any]:
        """The arguments of a `Task`."""
        tools = [imported("tool", name) for name in self.tools]
        return {
            "rewards": self.reward,
            "tools": tools,
            "env": self.env and imported("env", self.env),
        }


@dataclass(frozen=True)
class GRPOConfig(TaskConfig):
    loss_type: str = option("dapo", ", ".join(POLICY_LOSSES))
    scale: str = option("group", "advantages are divided by the std of: group, batch or none")
    beta: float = option(0.0, "the weight of the KL to the model that the stage starts from")
    use_bias_correction_kl: bool = option(False, "weight the KL by the importance ratio")
    entropy_coef: float = option(0.0, "the weight of an entropy bonus")
    updates_per_rollout: int = option(1, "optimiser steps on each batch of samples")
    epsilon: float = option(0.2, "the clip range of the steps after a batch's first")
    epsilon_high: float | None = option(None, "another upper clip range, or cispo's cap")
    dual_clip: float | None = option(None, "caps the ratio of a token with a negative advantage")
    importance_sampling_level: str = option("token", "token, or sequence for GSPO")
    max_length: int | None = option(None, "what dr_grpo divides by; without it, --max-new-tokens")
    sapo_temperature_pos: float = option(SAPO_TEMPERATURES[0], "sapo's, for positive advantages")
    sapo_temperature_neg: float = option(SAPO_TEMPERATURES[1], "sapo's, for the others")
    resample_rounds: int = option(0, "DAPO's extra rounds of prompts, to replace equal groups")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("scale", self.scale, SCALES)
        check_count("updates_per_rollout", self.updates_per_rollout)
        check_count("resample_rounds", self.resample_rounds, at_least=0)
        check_number("entropy_coef", self.entropy_coef, at_least=0)
        PolicySettings(**self.loss_options)
        if self.use_bias_correction_kl and not self.beta:
            raise InputError("use_bias_correction_kl has no effect unless beta is above 0")

    @property
    def loss_options(self) -> dict[str, Any]:
        options = picked(vars(self), PolicySettings)
        if self.loss_type == "dr_grpo" and self.max_length is None:
            options["max_length"] = self.max_new_tokens
        return options


@dataclass(frozen=True)
class DPOConfig(StageConfig):
    beta: float = option(0.1, "DPO's inverse temperature")
    loss_type: str = option("sigmoid", ", ".join(PREFERENCE_LOSSES))
    label_smoothing: float = option(0.0, "the chance that a pair is the wrong way round")
    sft_weight: float = option(0.0, "the weight of the chosen text's NLL")
    length_normalize: bool = option(False, "divide each log-ratio by its reply's length")
    length_penalty: float = option(0.0, "R-DPO's weight on the difference in length")
    ld_alpha: float = option(1.0, "LD-DPO's weight on the tokens past the shorter reply")
    margin_column: str | None = option(None, "a column with the margin that each pair must reach")
    weight_column: str | None = option(None, "a column with each pair's weight")

    def __post_init__(self) -> None:
        super().__post_init__()
        PreferenceSettings(**self.loss_options)
        unused = bool(self.margin_column) and self.loss_type == "apo_zero"
        refuse_unused("margin_column", unused, self.loss_type)

    @property
    def loss_options(self) -> dict[str, Any]:
        return picked(vars(self), PreferenceSettings)
