"""Functions that torch.compile treats as one operator."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])


def opaque(fake: Callable[..., Any]) -> Callable[[F], F]:
    """Registers a function that changes no argument as the operator `rlkern::<its name>`.

    `fake` gives the shapes of its results. Eager calls go straight to the function, because the
    operator adds dispatch time to each call and loads the compiler on the first.
    """

    def register(function: F) -> F:
        operator = torch.library.custom_op(
            f"rlkern::{function.__name__}", function, mutates_args=()
        )
        operator.register_fake(fake)

        @wraps(function)
        def call(*args: Any) -> Any:
            return operator(*args) if torch.compiler.is_compiling() else function(*args)

        return cast(F, call)

    return register
