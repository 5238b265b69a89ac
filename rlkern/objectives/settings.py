"""The options of each objective, and their checks. This module loads no torch."""

import math
from dataclasses import dataclass

from rlkern.options import InputError, check_choice, check_count, check_number, refuse_unused

POLICY_LOSSES = ("dapo", "grpo", "bnpo", "dr_grpo", "cispo", "sapo")
SAPO_TEMPERATURES = (1.0, 1.05)
PREFERENCE_LOSSES = (
    "sigmoid",
    "hinge",
    "ipo",
    "robust",
    "apo_zero",
    "apo_down",
    "exo_pair",
    "nca_pair",
    "bco_pair",
    "sppo_hard",
    "discopop",
)
DISCOPOP_TAU = 0.05
SCALES = ("group", "batch", "none")
ABLATIONS = ("no-thinning", "no-thickening", "no-pass-rate")


@dataclass(frozen=True)
class PolicySettings:
    loss_type: str = "dapo"
    beta: float = 0.0
    epsilon: float = 0.2
    epsilon_high: float | None = None
    dual_clip: float | None = None
    entropy_coef: float = 0.0
    importance_sampling_level: str = "token"
    use_bias_correction_kl: bool = False
    max_length: int | None = None
    sapo_temperature_pos: float = SAPO_TEMPERATURES[0]
    sapo_temperature_neg: float = SAPO_TEMPERATURES[1]

    def __post_init__(self) -> None:
        kind = self.loss_type
        check_choice("loss_type", kind, POLICY_LOSSES)
        level = self.importance_sampling_level
        check_choice("importance_sampling_level", level, ("token", "sequence"))
        check_number("beta", self.beta, at_least=0)
        check_number("epsilon", self.epsilon, at_least=0)
        check_number("entropy_coef", self.entropy_coef)
        check_number("sapo_temperature_pos", self.sapo_temperature_pos, above=0)
        check_number("sapo_temperature_neg", self.sapo_temperature_neg, above=0)
        if self.epsilon_high is not None:
            check_number("epsilon_high", self.epsilon_high, at_least=0)
            refuse_unused("epsilon_high", kind == "sapo", kind)
        if self.dual_clip is not None:
            check_number("dual_clip", self.dual_clip, above=1)
            refuse_unused("dual_clip", not self.clipped, kind)
        if self.max_length is not None:
            check_count("max_length", self.max_length)
            refuse_unused("max_length", kind != "dr_grpo", kind)
        elif kind == "dr_grpo":
            raise InputError("loss_type='dr_grpo' divides by max_length, which was not given")
        refuse_unused("epsilon", self.epsilon != 0.2 and not self.clipped, kind)
        temperatures = (self.sapo_temperature_pos, self.sapo_temperature_neg)
        changed = temperatures != SAPO_TEMPERATURES
        refuse_unused("sapo_temperature_pos/neg", changed and kind != "sapo", kind)

    @property
    def clipped(self) -> bool:
        """Whether the surrogate is PPO's clip, which is the one that Triton's kernel computes."""
        return self.loss_type in ("dapo", "grpo", "bnpo", "dr_grpo")

    @property
    def by_sequence(self) -> bool:
        return self.importance_sampling_level == "sequence"

    @property
    def has_kernel(self) -> bool:
        """Whether Triton's kernels compute a token's surrogate and KL with these settings."""
        return self.clipped and not (self.by_sequence or self.use_bias_correction_kl)

    @property
    def counts_sequences(self) -> bool:
        return self.loss_type in ("grpo", "sapo", "dr_grpo")

    def log_bounds(self) -> tuple[float, float, float]:
        """The lower clip, upper clip and dual clip, as log-ratios."""
        high = self.epsilon if self.epsilon_high is None else self.epsilon_high
        low = math.log1p(-self.epsilon) if self.epsilon < 1 else -math.inf
        return low, math.log1p(high), math.log(self.dual_clip) if self.dual_clip else math.inf


@dataclass(frozen=True)
class PreferenceSettings:
    loss_type: str = "sigmoid"
    beta: float = 0.1
    label_smoothing: float = 0.0
    sft_weight: float = 0.0
    length_normalize: bool = False
    length_penalty: float = 0.0
    ld_alpha: float = 1.0
    discopop_tau: float = DISCOPOP_TAU

    def __post_init__(self) -> None:
        kind = self.loss_type
        check_choice("loss_type", kind, PREFERENCE_LOSSES)
        check_number("beta", self.beta, above=0)
        check_number("label_smoothing", self.label_smoothing, at_least=0, below=0.5)
        check_number("sft_weight", self.sft_weight, at_least=0)
        check_number("length_penalty", self.length_penalty)
        check_number("ld_alpha", self.ld_alpha, at_least=0, at_most=1)
        smoothed = self.label_smoothing != 0
        if kind == "exo_pair":
            check_number("label_smoothing of exo_pair", self.label_smoothing, above=0)
        else:
            refuse_unused("label_smoothing", smoothed and kind not in ("sigmoid", "robust"), kind)
        refuse_unused("length_penalty", self.length_penalty != 0 and not self.has_margin, kind)
        check_number("discopop_tau", self.discopop_tau, above=0)
        refuse_unused(
            "discopop_tau", self.discopop_tau != DISCOPOP_TAU and kind != "discopop", kind
        )

    @property
    def has_margin(self) -> bool:
        """Whether the loss reads the two rewards' difference, which a margin shifts."""
        return self.loss_type not in ("apo_zero", "nca_pair", "bco_pair", "sppo_hard")


@dataclass(frozen=True)
class Shaping:
    max_length: int
    min_length: int = 0
    alpha: float = 0.2
    ablation: str | None = None

    def __post_init__(self) -> None:
        check_count("max_length", self.max_length)
        check_count("min_length", self.min_length, at_least=0)
        # From one half on, a wrong answer could outscore a right one.
        check_number("alpha", self.alpha, at_least=0, below=0.5)
        if self.ablation is not None:
            check_choice("ablation", self.ablation, ABLATIONS)
        if self.min_length >= self.max_length:
            raise InputError(f"min_length must be below max_length ({self.max_length})")
