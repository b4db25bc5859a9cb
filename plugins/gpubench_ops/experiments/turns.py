"""Which of an experiment's points take turns, and why the others are left to processes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpubench_ops.analysis.agreement import turns_agree
from gpubench_ops.host.machine import host_room_mib
from gpubench_ops.records import NO_GPU, Job, Point, Result, Telemetry
from gpubench_ops.records.change import Pair, in_turns, observations_of
from gpubench_ops.runner.job_gpu import device_of
from gpubench_ops.runner.registry import all_suites

SERVER = "llama-server"
_HEADROOM = 1.15  # a server holds a little more than the process that was measured. A round number.


def with_server(job: Job) -> Job:
    return job.replace(
        environment=job.environment.replace(programs=sorted({*job.environment.programs, SERVER}))
    )


@dataclass
class Turns:
    """An experiment's pairs in turns, which are never pooled with its pairs of processes."""

    wanted: Sequence[Point] = ()  # set by whoever runs the experiment
    pairs: dict[Point, list[Pair]] = field(default_factory=lambda: defaultdict(list))
    results: list[tuple[Result, Result]] = field(default_factory=list)
    refused: dict[Point, str] = field(default_factory=dict)
    fitting: set[Point] = field(default_factory=set)

    def consider(self, job: Job, processes: Sequence[tuple[Result, Result]]) -> None:
        """Works out whether both sides fit, from the processes that gave these points' values."""
        for group in (
            all_suites()[job.suite].turn_groups(job.replace(points=self.wanted)) if self.wanted else ()
        ):
            group = [point for point in group if point not in self.fitting and point not in self.refused]
            used = [[one for pair in processes for one in _telemetry(pair[side], group)] for side in (0, 1)]
            if all(used) and (reason := _why_not_both(processes[-1], used)):
                self.refused |= dict.fromkeys(group, reason)
            elif all(used):
                self.fitting.update(group)

    def stand_for(self, point: Point, processes: Sequence[Pair]) -> bool:
        may = point in self.fitting and point not in self.refused
        return may and bool(processes) and turns_agree(processes, self.pairs[point])

    def add(self, points: Sequence[Point], old: Result, new: Result) -> None:
        self.results.append((old, new))
        for side, result in (("old", old), ("new", new)):
            if result.status.is_failure:
                self.refused |= dict.fromkeys(points, f"on the {side} side, {result.status}: {result.detail}")
                return
        before, after = observations_of(old, {}), observations_of(new, {})
        for point in points:
            self.pairs[point].append((before[in_turns(point)], after[in_turns(point)]))

    def why_not(self, point: Point, processes: Sequence[Pair]) -> str | None:
        if self.pairs[point] and point not in self.refused and not self.stand_for(point, processes):
            return "the two methods disagree"
        return self.refused.get(point)


def _telemetry(result: Result, points: Sequence[Point]) -> list[Telemetry]:
    own = (one for one in result.measurements if one.point in points and one.value is not None)
    return [result.runs[index].telemetry for one in own for index in one.runs]


def _why_not_both(pair: tuple[Result, Result], used: Sequence[Sequence[Telemetry]]) -> str | None:
    """Goes by what each side took alone, since a driver may spill into the host's memory and not refuse."""
    old, new = (result.job for result in pair)
    if old.gpu != new.gpu or new.gpu.members:
        return "the sides do not run on one GPU"

    def together(peak: str) -> float | None:
        peaks = [max(getattr(one, peak) or 0 for one in side) for side in used]
        return _HEADROOM * sum(peaks) if all(peaks) else None

    ram, vram, room = together("peak_ram_mib"), together("peak_vram_mib"), host_room_mib()
    if any(job.environment.backend != NO_GPU for job in (old, new)):
        latest, gpu = used[1][-1], device_of(new.gpu, new.environment.backend)
        if not (vram and gpu and latest.total_vram_mib):
            return "nothing says whether both sides fit on the GPU"
        if vram + (latest.others_vram_mib or 0) > latest.total_vram_mib:
            return "both sides do not fit on the GPU"
        room = gpu.room_mib() - vram if gpu.shares_host_memory else room
    if ram is None:
        return "nothing says whether both sides fit in the host's memory"
    return "both sides do not fit in the host's memory" if ram > room else None
