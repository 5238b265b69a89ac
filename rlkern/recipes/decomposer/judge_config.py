"""The options that choose the judge of rubrics."""

from dataclasses import dataclass

from rlkern.models.loading import DEFAULT_MODEL
from rlkern.options import check_count, check_number, option
from rlkern.rewards.service import check_url

KEY_VARIABLE = "RLKERN_JUDGE_API_KEY"


@dataclass(frozen=True)
class RubricJudgeConfig:
    judge: str = option(DEFAULT_MODEL, "a causal LM, module:function, or a model at --judge-url")
    judge_url: str | None = option(
        None,
        f"an OpenAI-compatible server, ending in /v1; its key is read from {KEY_VARIABLE}",
        free=True,
    )
    judge_timeout: float = option(60.0, "seconds to wait for a whole reply", free=True)
    judge_retries: int = option(3, "further attempts after a judge call fails", free=True)
    judge_workers: int = option(8, "requests that the judge's server gets at once", free=True)

    def check(self) -> None:
        check_number("judge_timeout", self.judge_timeout, above=0)
        check_count("judge_retries", self.judge_retries, at_least=0)
        check_count("judge_workers", self.judge_workers)
        if self.judge_url is not None:
            check_url("judge_url", self.judge_url)
