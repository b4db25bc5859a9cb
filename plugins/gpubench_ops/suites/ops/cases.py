"""The two kinds of cases: those of a model's graphs, and those that test-backend-ops brings."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from gpubench_ops.errors import JobFailed
from gpubench_ops.home import state_folder, write_atomically
from gpubench_ops.llama.install import EXPORT_GRAPH_OPS
from gpubench_ops.llama.logs.failures import classify
from gpubench_ops.llama.options import Options, UnsupportedFlag
from gpubench_ops.records import Purpose, Record, Status, content_id, new_id
from gpubench_ops.records.patterns import matches
from gpubench_ops.runner.bench import Bench
from gpubench_ops.suites.ops.graphs import DEBUG_VARIABLES, Exported, count_runs, has_both_graphs
from gpubench_ops.suites.ops.known import Operation
from gpubench_ops.suites.ops.program import Arguments, BackendOps
from gpubench_ops.suites.ops.rows import op_of
from gpubench_ops.suites.ops.settings import OpsSettings

_EXPORT_TRIES = 3  # it may exit before its log is written
_SPECIAL = re.compile(r"[\\^$.*+?()\[\]{}|]")  # in C++'s regular expressions


class BuiltInCases:
    def __init__(self, program: BackendOps, settings: OpsSettings) -> None:
        self._program, self._patterns = program, settings.operations

    @cached_property
    def listed(self) -> dict[str, Operation]:
        """It cannot list its timed cases without running them."""
        wanted = [op_of(pattern) for pattern in self._patterns if not pattern.startswith("!")]
        # A fused case has a name of its own, which the list lacks.
        known = [
            *self._program.operation_names(),
            *(one.upper() for one in wanted if re.fullmatch(r"\w+", one)),
        ]
        left_out = [pattern for pattern in self._patterns if pattern.startswith("!")]
        if not (ops := sorted({op for op in known if matches([*wanted, *left_out], op)})):
            raise JobFailed(Status.NO_RESULT, f"ggml has no operation like {' or '.join(self._patterns)}")
        done, rows = self._program.run("perf", ["-o", ",".join(ops), *self._of_params()], "list the cases")
        if not done.ok:
            raise JobFailed(done.run.status, done.reason)
        found = {r.name: Operation() for r in rows if r.supported and matches(self._patterns, r.name, r.op)}
        if not found:
            where = f"{' or '.join(self._patterns)} on {self._program.device}"
            raise JobFailed(Status.NO_RESULT, f"test-backend-ops times no case like {where}")
        return found

    def _of_params(self) -> Arguments:
        """Spares it the cases that lack the words of the patterns' parameters."""
        wanted = (pattern.partition("(")[2] for pattern in self._patterns if not pattern.startswith("!"))
        words = [re.findall(r"[\w=,]+", re.sub(r"\[.*?\]", "*", params)) for params in wanted]
        return ["-p", "|".join(".*".join(own) for own in words)] if words and all(words) else []

    def known(self, names: Sequence[str]) -> dict[str, Operation]:
        return dict.fromkeys(names, Operation())

    def select(self, names: Sequence[str]) -> Arguments:
        params = (_SPECIAL.sub(r"\\\g<0>", name.partition("(")[2][:-1]) for name in names)
        return ["-o", ",".join(sorted(set(map(op_of, names)))), "-p", f"^(?:{'|'.join(params)})$"]


class _Export(Record):
    operations: dict[str, Operation]
    lines: dict[str, str]
    unsupported: tuple[str, ...] = ()


class ModelCases:
    """An export numbers operations as its own build does, so each build makes its own. That reads the whole model."""

    def __init__(self, program: BackendOps, settings: OpsSettings, bench: Bench) -> None:
        self._program, self._settings, self._bench = program, settings, bench
        self._lines: dict[str, str] = {}

    @cached_property
    def listed(self) -> dict[str, Operation]:
        export, graphs = self._export, set(self._settings.graphs)
        return {
            n: one
            for n, one in export.operations.items()
            if n not in export.unsupported and graphs & one.runs.keys()
        }

    def known(self, names: Sequence[str]) -> dict[str, Operation]:
        """Returns those of these cases that can be run. A bisection tries an earlier build's export first."""
        if self._bench.job.purpose is Purpose.BISECTION and (earlier := _read(self._cached("latest"))):
            self._lines = earlier.lines
            if set(names) <= earlier.lines.keys():
                _, rows = self._program.run("support", self.select(names), "try an earlier export")
                if [row.name for row in rows] == list(names):
                    return {name: earlier.operations[name] for name in names}
        self._lines = self._export.lines
        return {name: one for name in names if (one := self._export.operations.get(name))}

    def select(self, names: Sequence[str]) -> Arguments:
        return self._test_file([self._lines[name] for name in names])

    def _test_file(self, lines: Sequence[str]) -> Arguments:
        path = self._bench.scratch / f"{new_id()}.txt"
        path.write_text("".join(f"{line}\n" for line in lines))
        return ["--test-file", path]

    @property
    def _shape(self) -> dict[str, int | str]:
        own = self._settings
        return {
            "context": max(own.context, own.ubatch),
            "n_batch": own.ubatch,
            "n_ubatch": own.ubatch,
            "flash_attn": int(own.flash_attn),
            "type_k": own.type_k,
            "type_v": own.type_v,
        }

    def _cached(self, *of: object) -> Path:
        bench = self._bench
        key = content_id(bench.job.environment.label, bench.fingerprint.model_hash, self._shape, *of)
        return state_folder("cache", "operations") / key

    @cached_property
    def _export(self) -> _Export:
        llama = self._bench.llama
        programs = [llama.program(EXPORT_GRAPH_OPS), llama.linkage.get(EXPORT_GRAPH_OPS)]
        path = self._cached(programs, llama.circumstances, self._bench.job.environment.place.model_dump())
        export = _read(path) or self._exported()
        for place in (path, self._cached("latest")):
            write_atomically(place, export.model_dump_json())
        return export

    def _exported(self) -> _Export:
        text, log = self._run_exporter()
        try:
            lines = [one for one in map(Exported.read, filter(None, text.splitlines())) if not one.is_empty]
        except ValueError as error:
            raise JobFailed(
                Status.NO_RESULT, f"{EXPORT_GRAPH_OPS} wrote an unknown format: {error}"
            ) from None
        done, rows = self._program.run("support", self._test_file([one.line for one in lines]), "name them")
        if not done.ok:
            raise JobFailed(done.run.status, done.reason)
        if not rows or len(rows) != len(lines):
            reason = (
                f"test-backend-ops named {len(rows)} of {len(lines)} operations on {self._program.device}"
            )
            raise JobFailed(Status.NO_RESULT, reason)
        counts = count_runs([(row.op, one) for row, one in zip(rows, lines, strict=True)], log)
        if not any(any(runs.values()) for runs in counts):
            raise JobFailed(Status.NO_RESULT, f"{EXPORT_GRAPH_OPS} printed no graph to count operations in")
        operations: dict[str, Operation] = {}
        for row, one, runs in zip(rows, lines, counts, strict=True):
            # Lines that differ only in a stride which is never used are one case.
            earlier = operations.get(row.name, Operation()).runs
            runs = {graph: earlier.get(graph, 0) + runs.get(graph, 0) for graph in earlier | runs}
            operations[row.name] = Operation(runs=runs, bytes=sum(t.bytes or 0 for t in one.tensors))
        return _Export(
            operations=operations,
            lines={row.name: one.line for row, one in zip(rows, lines, strict=True)},
            unsupported=tuple(row.name for row in rows if not row.supported),
        )

    def _run_exporter(self) -> tuple[str, str]:
        """Returns its file and its log, which is too long for a run's own."""
        bench, program = self._bench, self._bench.llama.program(EXPORT_GRAPH_OPS)
        assert bench.job.model.path
        options, out, log = (
            Options(bench.llama.help(program)),
            bench.scratch / "ops",
            bench.scratch / "graphs",
        )
        try:
            argv = [program.path, *options.need("--model", bench.inside(bench.job.model.path))]
            argv += [word for name, value in self._shape.items() for word in options.spell(name, value)]
            argv += options.need("--output", bench.inside(out)) + options.need(
                "--log-file", bench.inside(log)
            )
            # Repacking would copy the weights into memory.
            argv += options.need("--verbose") + options.if_listed("--no-repack")
        except UnsupportedFlag as error:
            raise JobFailed(Status.UNSUPPORTED, f"{program.path}: {error}") from error
        for _ in range(_EXPORT_TRIES):
            done = bench.run(
                argv, label="export", variables=DEBUG_VARIABLES, classifier=classify, sampled=False
            )
            if not done.ok:
                raise JobFailed(done.run.status, done.reason)
            if has_both_graphs(text := log.read_text(errors="replace")):
                return out.read_text(errors="replace"), text
        raise JobFailed(Status.NO_RESULT, f"{EXPORT_GRAPH_OPS} logged no whole graph, {_EXPORT_TRIES} times")


def _read(path: Path) -> _Export | None:
    with suppress(OSError, ValueError):
        return _Export.model_validate_json(path.read_bytes())
    return None
