"""Runs llama.cpp's programs for a suite, and holds them to the job's GPU."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from gpubench_ops.errors import JobFailed
from gpubench_ops.host.supervisor import Finished
from gpubench_ops.llama import kept
from gpubench_ops.llama.dialect import UnsupportedFlag, bench_arguments, completion_arguments
from gpubench_ops.llama.install import Program
from gpubench_ops.llama.logs.bench_output import parse_bench
from gpubench_ops.llama.logs.facts import load_time_s, parse_build
from gpubench_ops.llama.logs.failures import classify
from gpubench_ops.llama.logs.vulkan_timings import PROFILING_VARIABLES
from gpubench_ops.llama.placement import Placement, find_placement
from gpubench_ops.records import Scalar, Status
from gpubench_ops.records.facts import Facts
from gpubench_ops.runner.bench import Bench

# llama-completion exits without flushing its log, so on a busy CPU one good run in ten lacks its last lines.
# At that rate, eight tries all fail once in 10^8 loads.
_COMPLETION_TRIES = 8


class DeviceFacts(Facts):
    device: str | None = None  # as llama.cpp names it
    coopmat: str | None = None


class LlamaRuns:
    """Runs llama.cpp on a job's model. A run on the wrong device raises JobFailed, so no number of it is kept."""

    def __init__(self, bench: Bench) -> None:
        assert bench.job.model.path, "a llama.cpp suite plans model files"
        self._bench = bench
        self._model = bench.inside(bench.job.model.path)
        self._device = bench.llama.device()

    def llama_bench(
        self,
        tests: Sequence[str],
        params: Mapping[str, Scalar],
        *,
        repetitions: int,
        label: str,
        verbose: bool = False,
        profiled: bool = False,
        ubatches: Sequence[int] = (),
    ) -> Finished:
        """Runs these tests in one process, at each of any `ubatches`. It is `ok` only if each printed a row."""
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
        finished = self._run(self._bench.llama.bench, arguments, label, variables)
        if rows := parse_bench(finished.stdout):
            self._note_build(rows[0].build_commit)
            self._check_placement(finished)
        printed = [row.test for row in rows]
        if finished.ok and any(printed.count(test) < (len(ubatches) or 1) for test in tests):
            return self._bench.set_status(finished, Status.NO_RESULT, "llama-bench printed no row")
        return finished

    def completion(
        self,
        *,
        context: int,
        label: str,
        n_ubatch: int | None = None,
        kv_type: str | None = None,
        prompt: str = "Hello",
        prepare: Callable[[], None] = lambda: None,
    ) -> Finished:
        """Loads the model and generates one token. It is `ok` only if llama.cpp reports having done so.

        A run whose log is cut short is repeated, and `prepare` is called before every try.
        """
        arguments = partial(
            completion_arguments, context=context, n_ubatch=n_ubatch, kv_type=kv_type, prompt=prompt
        )
        for _ in range(_COMPLETION_TRIES):
            prepare()
            finished = self._run(self._bench.llama.completion, arguments, label, None)
            if not finished.ok:
                return finished
            if load_time_s(finished.text) is not None:
                self._note_build(build.commit if (build := parse_build(finished.text)) else None)
                self._check_placement(finished)
                return finished
            self._bench.set_status(finished, Status.OK, "not counted: its log ends before the load time")
        detail = f"it exited without a load time, {_COMPLETION_TRIES} times in a row"
        if self._bench.llama.completion.path.endswith("llama-cli"):
            detail += "; a recent llama-cli prints none, so install llama-completion beside it"
        return self._bench.set_status(finished, Status.NO_RESULT, detail)

    def _run(
        self,
        program: Program,
        arguments: Callable[..., list[str]],
        label: str,
        variables: Mapping[str, str] | None,
    ) -> Finished:
        on_gpu = self._bench.job.environment.backend != "cpu"
        try:
            flags = arguments(
                self._bench.llama.help(program), model=self._model, gpu=on_gpu, device=self._device
            )
        except UnsupportedFlag as error:
            raise JobFailed(Status.UNSUPPORTED, f"{program.path}: {error}") from error
        finished = self._bench.run(
            [program.path, *flags], label=label, variables=variables, classifier=classify
        )
        if wanted := self._bench.job.kept:
            kept.check_backends(wanted, program, finished.text)
        # A large model that fell back to the CPU is too slow to finish.
        if finished.run.status is Status.TIMEOUT and self._placement(finished).status is Status.CPU_FALLBACK:
            self._check_placement(finished)
        return finished

    def _note_build(self, commit: str | None) -> None:
        """Records the commit that a run printed. A cached `--version` can be stale behind a wrapper script."""
        if self._bench.job.revision is None and commit != "unknown":
            self._bench.add_to_fingerprint(build=commit or None)
        if (wanted := self._bench.job.kept) and commit:
            kept.check_build(wanted, commit)

    def _placement(self, finished: Finished) -> Placement:
        gpu = self._bench.supervisor.gpu
        return find_placement(
            finished.text,
            self._bench.job.environment,
            address=gpu.identity.address if gpu else None,
            vendor=gpu.identity.vendor if gpu else None,
            device=self._device,
        )

    def _check_placement(self, finished: Finished) -> None:
        """Records the device that a run used, and raises JobFailed if it is not the job's."""
        bench, placement = self._bench, self._placement(finished)
        bench.runs[finished.index] = finished.run.replace(backend=placement.backend)
        if placement.status is not Status.OK:
            bench.set_status(finished, placement.status, placement.reason)
            raise JobFailed(placement.status, str(placement.reason))
        if banner := placement.banner:
            bench.add_to_fingerprint(
                capabilities=placement.capabilities, gpu_name=bench.fingerprint.gpu_name or banner.name
            )
            bench.note(DeviceFacts(device=f"{banner.id}: {banner.name}", coopmat=banner.coopmat))
