"""Reads the workload's report: its own marked lines, and MIOpen's lines between them."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from gpubench_ops.suites.conv.geometry import Call, UnusableError
from gpubench_ops.suites.conv.logs import FoundConvolutions, read_lines
from gpubench_ops.suites.conv.miopen import PRECISIONS
from gpubench_ops.suites.conv.records import ConvCollection, ConvConfig, ConvSource, ConvUse

MARK = "gpubench-conv: "  # the workload cannot import this package, and has its own copy


class ShapeCollector:
    """Collects the shapes of a set of configurations, from as many processes as they take."""

    def __init__(self, configs: Sequence[ConvConfig], method: Literal["trace", "miopen"]) -> None:
        self._configs = {config.name: config for config in configs}
        self._method = method
        self._sources: dict[str, ConvSource] = {}
        self._uses: set[ConvUse] = set()
        self._versions: dict[str, str] = {}

    def read(self, lines: Iterable[str], ending: str) -> None:
        """Takes in one process's report. `ending` says how it ended, should that be in mid-configuration."""
        running, between = None, list[str]()
        for line in lines:
            report = _report(line)
            if report is None:
                if running and self._method == "miopen":
                    between.append(line)
            elif "start" in report:
                running, between = report["start"], []
            elif "end" in report:
                self._finish(self._configs[report["end"]], report, between)
                running = None
            else:
                self._versions = report
        if running:
            said = [line.strip() for line in between if line.strip() and "MIOpenDriver" not in line]
            self.fail(running, f"{ending}: {said[-1][:300]}" if said else ending)

    def fail(self, name: str, reason: str) -> None:
        self._sources[name] = ConvSource(name=name, error=reason)

    def pending(self, configs: Iterable[ConvConfig]) -> list[ConvConfig]:
        return [config for config in configs if config.name not in self._sources]

    def collection(self) -> ConvCollection:
        return ConvCollection(
            method=self._method,
            configs=tuple(self._configs.values()),
            sources=tuple(self._sources[name] for name in self._configs if name in self._sources),
            uses=tuple(sorted(self._uses)),
            torch=self._versions.get("torch"),
            torchvision=self._versions.get("torchvision"),
        )

    def _finish(self, config: ConvConfig, report: dict[str, Any], log: list[str]) -> None:
        if "error" in report:
            self.fail(config.name, report["error"])
            return
        if self._method == "miopen":
            found = read_lines(log, config.model, config.name)
            silent = "MIOpen logged no convolution"
        else:
            found = _traced(config, report["calls"])
            silent = "the model ran no convolution that a dataset can hold"
        found.left_out += [f"{config.name}: {name} has no dataset row" for name in report["exotic"]]
        self._sources[config.name] = found.source(config.name, None if found.uses else silent)
        self._uses |= found.uses


def _report(line: str) -> dict[str, Any] | None:
    if not line.startswith(MARK):
        return None
    try:
        report: dict[str, Any] = json.loads(line.removeprefix(MARK))
    except json.JSONDecodeError:  # the process died while writing it
        return None
    return report


def _traced(config: ConvConfig, calls: list[dict[str, Any]]) -> FoundConvolutions:
    found = FoundConvolutions()
    for fields in calls:
        precision = fields.pop("precision")
        stated: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
        try:
            if precision not in PRECISIONS.values():
                raise UnusableError(f"MIOpen has no convolution in {precision}")
            found.uses.add(Call(**stated).use(config.model, precision, "fwd"))
        except UnusableError as error:
            found.left_out.append(f"{config.name}: {error}")
    return found
