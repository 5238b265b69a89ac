"""What `rlkern.patch` returns."""

from typing import Any


class Patch:
    """What `patch` changed. It is also a context manager that undoes it on exit.

    `off` has an entry for each speed-up that applies to the trainer: why it is off, or None.
    """

    def __init__(self) -> None:
        self.active = True
        self.off: dict[str, str | None] = {}
        self._changes: list[tuple[Any, str, Any, Any]] = []

    def __str__(self) -> str:
        by_reason: dict[str | None, list[str]] = {None: []}
        for name, reason in self.off.items():
            by_reason.setdefault(reason, []).append(name)
        return "rlkern: " + "; ".join(
            f"no {' or '.join(names)}, because {reason}" if reason else f"{', '.join(names)} on"
            for reason, names in by_reason.items()
            if names
        )

    def replace(self, owner: Any, name: str, value: Any) -> None:
        self._changes.append((owner, name, vars(owner).get(name), value))
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Any) -> None:
        """`owner.name(*args)` runs `wrapper(stock, *args)` until this patch is undone."""
        stock = getattr(owner, name)

        def method(*args: Any, **kwargs: Any) -> Any:
            return wrapper(stock, *args, **kwargs) if self.active else stock(*args, **kwargs)

        self.replace(owner, name, method)

    def undo(self) -> None:
        # accelerate may have wrapped a replacement since. That one stays, and passes calls on.
        self.active = False
        while self._changes:
            owner, name, before, value = self._changes.pop()
            if vars(owner).get(name) is value:
                delattr(owner, name) if before is None else setattr(owner, name, before)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()
