"""Which GPU kernels the test of a single operation ran, and how to run it elsewhere."""

from gpubench_ops.records.facts import Facts

_SHOWN = 2


class KernelFacts(Facts):
    """Both are by test."""

    kernel_names: dict[str, list[str]] = {}  # the longest first
    commands: dict[str, str] = {}  # a line that runs it without gpubench

    def kernels_of(self, test: str) -> str:
        names = self.kernel_names.get(test, [])
        return " + ".join(names[:_SHOWN] + [f"{len(names) - _SHOWN} more"] * (len(names) > _SHOWN))

    def differs_from(self, earlier: "KernelFacts", test: str) -> bool:
        """Kernels that are unknown on either side do not differ."""
        before, now = (set(facts.kernel_names.get(test, ())) for facts in (earlier, self))
        return bool(before and now) and before != now

    def since(self, earlier: "KernelFacts", test: str) -> list[str]:
        """Returns lines with a test's kernels before and now, and its command, as far as they are known."""
        before, now = earlier.kernels_of(test), self.kernels_of(test)
        is_same = before and now and not self.differs_from(earlier, test)
        kernels = {"kernels, as before": now} if is_same else {"kernels before": before, "kernels now": now}
        lines = [f"{label}: {names}" for label, names in kernels.items() if names]
        return lines + ([self.commands[test]] if test in self.commands else [])
