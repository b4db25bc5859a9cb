"""Chooses environments, models and tests by patterns, each of which must choose something."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from gpubench_ops.config.validation import suggestion
from gpubench_ops.errors import InputError
from gpubench_ops.records.patterns import matches
from gpubench_ops.warehouse.tables.results import Series


def refuse_unmatched(patterns: Sequence[str], known: Collection[str], kind: str) -> None:
    """A typo beside a good pattern would otherwise leave something unchecked, with no word of it."""
    for pattern in patterns:
        if not pattern.startswith("!") and not matches([pattern], *known):
            raise InputError(f"no {kind} matches {pattern!r}; {suggestion(pattern, known)}")


@dataclass(frozen=True)
class Narrowing:
    environments: Sequence[str] = ("*",)
    models: Sequence[str] = ("*",)
    tests: Sequence[str] = ("*",)

    def keeps(self, series: Series) -> bool:
        return (
            matches(self.environments, series.environment, series.environment_label)
            and matches(self.models, series.model)
            and matches(self.tests, series.test)
        )

    def refuse_unused(self, series: Collection[Series], which: str = "") -> None:
        environments = {name for one in series for name in (one.environment, one.environment_label)}
        refuse_unmatched(self.environments, environments, f"environment{which}")
        refuse_unmatched(self.models, {one.model for one in series}, f"model{which}")
        refuse_unmatched(self.tests, {one.test for one in series}, f"test{which}")
