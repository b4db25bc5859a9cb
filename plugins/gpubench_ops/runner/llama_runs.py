"""Runs llama.cpp's programs for a suite, and holds them to the job's GPU."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from gpubench_ops.errors import JobFailed
from gpubench_ops.host.supervisor import Finished
from gpubench_ops.llama import kept
from gpubench_ops.llama.dialect import (
    bench_arguments,
    can_stay_off_gpu,
    completion_arguments,
    perplexity_arguments,
    run_settings,
    server_arguments,
    serving_arguments,
)
from gpubench_ops.llama.install import Program
from gpubench_ops.llama.logs.bench_output import parse_bench
from gpubench_ops.llama.logs.bench_row import BenchRow, bench_test_sizes
from gpubench_ops.llama.logs.facts import context_settings, load_time_s, parse_build
from gpubench_ops.llama.logs.failures import classify
from gpubench_ops.llama.logs.vulkan_timings import PROFILING_VARIABLES
from gpubench_ops.llama.memory_sizes import RunShape
from gpubench_ops.llama.options import UnsupportedFlag
from gpubench_ops.llama.placement import Placement, find_placement
from gpubench_ops.llama.settings import Settings, contradiction
from gpubench_ops.records import Scalar, Status
from gpubench_ops.records.facts import Facts
from gpubench_ops.runner.bench import Bench
from gpubench_ops.runner.host_room import why_llama_is_too_large

# llama-completion exits without flushing its log, so on a busy CPU one good run in ten lacks its last lines.
# At that rate, eight tries all fail once in 10^8 loads.
_COMPLETION_TRIES = 8
_ANY_RUN = RunShape(context=4096, n_ubatch=512)  # where its settings do not say


class DeviceFacts(Facts):
    device: str | None = None  # as llama.cpp names it
    coopmat: str | None = None


class PresetFacts(Facts):
    not_passed: tuple[str, ...] = ()  # the flags that are for another of llama.cpp's programs than this job's
    server_arguments: tuple[str, ...] = ()  # those that give llama-server the same settings


class LlamaRuns:
    """Runs llama.cpp on a job's model, with its preset's flags.

    A run on the wrong device, or with other settings, raises JobFailed, so that no number of it is kept.
    """

    def __init__(self, bench: Bench) -> None:
        assert bench.job.model.path, "a llama.cpp suite plans model files"
        self._bench = bench
        self._model = bench.inside(bench.job.model.path)
        self._device = bench.llama.device()
        self._on_gpu = bench.job.environment.backend != "cpu"
        self._own_flags: dict[Program, dict[str, Scalar]] = {}

    def llama_bench(
        self,
        tests: Sequence[str],
        params: Settings,
        *,
        repetitions: int,
        label: str,
        verbose: bool = False,
        profiled: bool = False,
        ubatches: Sequence[int] = (),
    ) -> Finished:
        """Runs these tests in one process, at each of any `ubatches`. It is `ok` only if each printed a row."""
        program = self._bench.llama.bench
        params = self._settings(program, params)
        arguments = partial(
            bench_arguments,
            tests=tests,
            repetitions=repetitions,
            params=params,
            verbose=verbose,
            progress=profiled,
            ubatches=ubatches,
        )
        variables = PROFILING_VARIABLES if profiled else None
        largest = {"context": max(sum(bench_test_sizes(test)) for test in tests)}
        largest |= {"n_ubatch": max(ubatches)} if ubatches else {}
        finished = self._run(program, arguments, label, params | largest, variables)
        if rows := parse_bench(finished.stdout):
            self._note_build(rows[0].build_commit)
            self._check_placement(finished)
            self._check_rows(finished, rows, params, ubatches or [None])
        printed = [row.test for row in rows]
        if finished.ok and any(printed.count(test) < (len(ubatches) or 1) for test in tests):
            return self._bench.set_status(finished, Status.NO_RESULT, "llama-bench printed no row")
        return finished

    def _check_rows(
        self, finished: Finished, rows: Sequence[BenchRow], params: Settings, ubatches: Sequence[int | None]
    ) -> None:
        llama = self._bench.llama
        if rows[0].gpu_backends and not self._on_gpu and not can_stay_off_gpu(llama.help(llama.bench)):
            self._refuse(finished, Status.UNSUPPORTED, "this build cannot be kept off its GPU for a CPU run")
        asked = run_settings(params, gpu=self._on_gpu, device=self._device)
        for row in rows:
            swept = {"n_ubatch": own} if (own := row.params.get("n_ubatch")) and own in ubatches else {}
            # Older builds are kept off the GPU with this switch.
            off_gpu = {} if self._on_gpu else {"no_op_offload": row.params.get("no_op_offload", 0)}
            self._check_settings(finished, off_gpu | asked | swept, row.params)
        if max(map([row.test for row in rows].count, {row.test for row in rows})) > len(ubatches):
            reason = "llama-bench ran a test more than once, so it took some flag's value for a list"
            self._refuse(finished, Status.ENVIRONMENT_ERROR, reason)

    def _check_settings(self, finished: Finished, asked: Settings, reported: Settings) -> None:
        if wrong := contradiction(asked, reported):
            reason = f"{wrong}; if a wrapper or a variable sets that, move it to a preset"
            self._refuse(finished, Status.ENVIRONMENT_ERROR, reason)

    def _refuse(self, finished: Finished, status: Status, reason: str) -> None:
        self._bench.set_status(finished, status, reason)
        raise JobFailed(status, reason)

    def _settings(self, program: Program, params: Settings) -> dict[str, Scalar]:
        """Returns a run's own parameters, and those of the preset's flags that are for its program."""
        flags, llama = self._bench.job.flags, self._bench.llama
        if not flags:
            return dict(params)
        if program not in self._own_flags:
            try:
                own = {name: llama.own_settings(program, {name: value}) for name, value in flags.items()}
            except UnsupportedFlag as error:
                raise JobFailed(Status.UNSUPPORTED, f"{program.path}: {error}") from error
            if not_passed := tuple(name for name, taken in own.items() if not taken):
                self._bench.note(PresetFacts(not_passed=not_passed))
            self._own_flags[program] = {
                k: self._inside(v) for taken in own.values() for k, v in taken.items()
            }
        return {name: value for name, value in params.items() if name not in flags} | self._own_flags[program]

    def _inside(self, value: Scalar) -> Scalar:
        """A flag may name a file of the host's, such as a draft model."""
        is_file = isinstance(value, str) and value.startswith("/") and os.path.isfile(value)  # noqa: PTH113
        return self._bench.inside(Path(str(value))) if is_file else value

    def note_server_arguments(self, params: Settings) -> None:
        """Records how llama-server would be given these parameters, if the build has llama-completion to ask."""
        llama = self._bench.llama
        with suppress(JobFailed, UnsupportedFlag):
            arguments = server_arguments(
                llama.help(llama.completion),
                model=self._model,
                gpu=self._on_gpu,
                device=self._device,
                params=llama.own_settings(llama.completion, {**params, **self._bench.job.flags}),
            )
            self._bench.note(PresetFacts(server_arguments=tuple(arguments)))

    def completion(
        self,
        *,
        context: int,
        label: str,
        params: Settings | None = None,
        prompt: str = "Hello",
        prepare: Callable[[], None] = lambda: None,
    ) -> Finished:
        """Loads the model and generates one token. It is `ok` only if llama.cpp reports having done so.

        A run whose log is cut short is repeated, and `prepare` is called before every try.
        """
        program = self._bench.llama.completion
        params = self._settings(program, params or {})
        arguments = partial(completion_arguments, context=context, params=params, prompt=prompt)
        for _ in range(_COMPLETION_TRIES):
            prepare()
            finished = self._run(program, arguments, label, {"context": context} | params)
            if not finished.ok:
                return finished
            if load_time_s(finished.text) is not None:
                self.check_load(finished, params)
                return finished
            self._bench.set_status(finished, Status.OK, "not counted: its log ends before the load time")
        detail = f"it exited without a load time, {_COMPLETION_TRIES} times in a row"
        if program.path.endswith("llama-cli"):
            detail += "; a recent llama-cli prints none, so install llama-completion beside it"
        return self._bench.set_status(finished, Status.NO_RESULT, detail)

    def perplexity(self, text: Path, logits: Path, params: Settings, *, label: str) -> Finished:
        """Has llama-perplexity record a text's logits. Whether it did, only that file shows."""
        program = self._bench.llama.program("llama-perplexity")
        params = self._settings(program, params) | {"n_ubatch": params["n_ubatch"]}
        inside = self._bench.inside
        arguments = partial(perplexity_arguments, params=params, text=inside(text), logits=inside(logits))
        finished = self._run(program, arguments, label, params)
        if finished.ok:
            self.check_load(finished, params)
        return finished

    def server_command(
        self, params: Settings, listening: Sequence[str], requests: Sequence[int]
    ) -> tuple[list[str], Settings]:
        """Returns llama-server's command line, and the settings that it gives. `requests` are in tokens."""
        llama = self._bench.llama
        program = llama.program("llama-server")
        params = self._settings(program, params)
        if "kv_unified" not in self._bench.job.flags and "--kv-unified" not in llama.help(program):
            # An older server divides its context among the slots.
            del params["kv_unified"]
            params["context"] = int(params["context"]) * int(
                1 if "context" in self._bench.job.flags else params["parallel"]
            )
        if reason := why_llama_is_too_large(self._bench, replace(_ANY_RUN, server=True), params, requests):
            raise JobFailed(Status.OUT_OF_MEMORY, reason)
        return self._argv(program, partial(serving_arguments, params=params, listening=listening)), params

    def check_load(self, finished: Finished, params: Settings) -> None:
        """Holds a log that describes a model's load to the job's GPU and settings."""
        self._note_build(build.commit if (build := parse_build(finished.text)) else None)
        self._check_placement(finished)
        self._check_settings(finished, {"flash_attn": 1, **params}, context_settings(finished.text))

    def check_server(self, so_far: Finished, params: Settings) -> None:
        if wanted := self._bench.job.kept:
            kept.check_backends(wanted, self._bench.llama.program("llama-server"), so_far.text)
        self.check_load(so_far, params)

    def _argv(self, program: Program, arguments: Callable[..., list[str]]) -> list[str]:
        help_text = self._bench.llama.help(program)
        try:
            return [
                program.path,
                *arguments(help_text, model=self._model, gpu=self._on_gpu, device=self._device),
            ]
        except UnsupportedFlag as error:
            raise JobFailed(Status.UNSUPPORTED, f"{program.path}: {error}") from error

    def _run(
        self,
        program: Program,
        arguments: Callable[..., list[str]],
        label: str,
        sizes: Settings,
        variables: Mapping[str, str] | None = None,
    ) -> Finished:
        argv = self._argv(program, arguments)
        if reason := why_llama_is_too_large(self._bench, _ANY_RUN, sizes):
            return self._bench.not_run(label, Status.OUT_OF_MEMORY, reason)
        finished = self._bench.run(argv, label=label, variables=variables, classifier=classify)
        if wanted := self._bench.job.kept:
            kept.check_backends(wanted, program, finished.text)
        # A large model that fell back to the CPU is too slow to finish.
        if finished.run.status is Status.TIMEOUT and self._placement(finished).status is Status.CPU_FALLBACK:
            self._check_placement(finished)
        return finished

    def _note_build(self, commit: str | None) -> None:
        """Records the commit that a run printed. A cached `--version` can be out of date behind a wrapper script."""
        if self._bench.job.revision is None and commit != "unknown":
            self._bench.add_to_fingerprint(build=commit or None)
        if (wanted := self._bench.job.kept) and commit:
            kept.check_build(wanted, commit)

    def _placement(self, finished: Finished) -> Placement:
        gpu = self._bench.supervisor.gpu
        return find_placement(
            finished.text,
            self._bench.job.environment,
            gpus=[member.identity for member in gpu.members] if gpu else [],
            device=self._device,
            settings=self._bench.job.flags,
        )

    def _check_placement(self, finished: Finished) -> None:
        """Records the device that a run used, and raises JobFailed if it is not the job's."""
        bench, placement = self._bench, self._placement(finished)
        bench.runs[finished.index] = finished.run.replace(backend=placement.backend)
        if placement.status is not Status.OK:
            self._refuse(finished, placement.status, str(placement.reason))
        if banner := placement.banner:
            bench.add_to_fingerprint(
                capabilities=placement.capabilities,
                integer_dot=banner.properties.get("int dot"),
                gpu_name=bench.fingerprint.gpu_name or banner.name,
            )
            bench.note(DeviceFacts(device=f"{banner.id}: {banner.name}", coopmat=banner.coopmat))
