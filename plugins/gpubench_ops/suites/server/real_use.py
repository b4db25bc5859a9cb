"""Chat and the soak. They get servers of their own, so that they add nothing to the memory of the timed one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path

from gpubench_ops.errors import InputError, JobFailed
from gpubench_ops.llama.gguf.metadata import read_metadata
from gpubench_ops.llama.memory_sizes import SERVER_SLOTS
from gpubench_ops.llama.settings import Settings
from gpubench_ops.records import NO_GPU, Environment, Job, Measurement, Model, Point, Status
from gpubench_ops.runner.bench import Bench
from gpubench_ops.runner.llama_runs import LlamaRuns
from gpubench_ops.runner.server_client import BadAnswer, Client, Unreachable
from gpubench_ops.runner.server_session import NO_SAVING, Session, launched, where_listed
from gpubench_ops.suites.server import chat
from gpubench_ops.suites.server.metrics import GROWTH_KIB, LEAST_GROWTH_KIB, WELL_FORMED_PCT
from gpubench_ops.suites.server.soak import soak

CHAT, TEMPLATE, TOOL_CALL, IMAGE, SOAK = "chat", "chat-template", "tool-call", "image", "soak"
TESTS = (CHAT, TEMPLATE, TOOL_CALL, IMAGE, SOAK)
# Under these flags the server saves prompts, and a soak would only watch that cache fill.
SAVING_FLAGS = {*NO_SAVING, "cram", "ctxcp", "swa_checkpoints"}
_CONTEXT, _IMAGE_CONTEXT = 2048, 4096
# Each thread takes memory with its first request, and by default there is one for every core.
_FEW_THREADS = {"threads_http": SERVER_SLOTS + 2}
_CANNOT_LOAD = (Status.CRASHED, Status.UNSUPPORTED, Status.OUT_OF_MEMORY)


def points_of(model: Model, environment: Environment, params: Settings, *, soaks: bool) -> Iterator[Point]:
    yield from (WELL_FORMED_PCT.at(CHAT, stream=stream, **params) for stream in (0, 1))
    yield from (WELL_FORMED_PCT.at(test, **params) for test in (TEMPLATE, TOOL_CALL))
    if projector := _projector_of(Path(model.path or "")):
        yield WELL_FORMED_PCT.at(IMAGE, projector=projector.name, **params)
    memories = ["host"] if environment.backend == NO_GPU else ["host", "gpu"]
    yield from (GROWTH_KIB.at(SOAK, memory=memory, **params) for memory in memories if soaks)


def _projector_of(model: Path) -> Path | None:
    """Returns the first in the model's folder that makes embeddings of the model's width from images."""
    for file in sorted(model.parent.glob("*[mM][mM][pP][rR][oO][jJ]*.gguf")):
        with suppress(InputError):
            facts = read_metadata(file)
            width = facts.get("has_vision_encoder") and facts.get("vision.projection_dim")
            if width and width == read_metadata(model).get("embedding_length"):
                return file
    return None


def measure(job: Job, bench: Bench, soak_requests: int) -> None:
    """Runs each server once, whatever the job's `repeats`."""
    if points := [point for point in job.points if point.test != IMAGE]:
        runs = [len(bench.runs)]
        with _server(bench, points[0], "chat and soak", {"context": _CONTEXT}) as loaded:
            session = loaded()
            for point in (point for point in points if point.test != SOAK):
                bench.record(_judged(session, point, _check_of(job, point), runs))
            if soaked := [point for point in points if point.test == SOAK]:
                growth = soak(session, soak_requests, SERVER_SLOTS)
                for point in soaked:
                    bench.record(_growth(point, growth[str(point.params["memory"])], runs))
    for point in (point for point in job.points if point.test == IMAGE):
        bench.record(_image(job, bench, point))


def _server(
    bench: Bench, point: Point, label: str, own: Settings
) -> AbstractContextManager[Callable[[], Session]]:
    params = {"parallel": SERVER_SLOTS, "kv_unified": 1, **where_listed(bench, {**NO_SAVING, **_FEW_THREADS})}
    params |= {name: value for name, value in point.params.items() if name == "n_threads"}
    return launched(bench, LlamaRuns(bench), {**params, **own}, (), label, sampled=True)


def _check_of(job: Job, point: Point) -> Callable[[Client], None]:
    if point.test == CHAT:
        return chat.check_streamed if point.params["stream"] else chat.check_whole
    if point.test == TOOL_CALL:
        return chat.check_tool_call
    is_replaced = any(
        name.startswith("chat_template") for name in job.flags.keys() - {"chat_template_kwargs"}
    )
    template = (
        "" if is_replaced else read_metadata(str(job.model.path)).metadata.get("tokenizer.chat_template")
    )
    return partial(chat.check_template, template=template if isinstance(template, str) else "")


def _judged(
    session: Session, point: Point, check: Callable[[Client], None], runs: Sequence[int]
) -> Measurement:
    """What a model or a build may lack is a value, which alerts only if the control's is better. Chat must work."""

    def ask() -> Measurement:
        try:
            check(session.client)
        except chat.Untold as untold:
            return point.unknown(str(untold), runs=runs)
        except Unreachable:
            raise
        except BadAnswer as fault:
            if point.test == CHAT and not chat.may_be_innocent(fault):
                return point.failed(Status.WRONG_OUTPUT, f"llama-server: {fault}", runs=runs)
            return _lacking(point, str(fault), runs)
        return point.measured([[100]], runs=runs)

    return session.ask([ask])[0]


def _lacking(point: Point, why: str, runs: Sequence[int]) -> Measurement:
    return point.measured([[0]], runs=runs).replace(reason=why)


def _growth(point: Point, kib: float | None, runs: Sequence[int]) -> Measurement:
    if kib is None:
        return point.unknown("the server's memory cannot be read", runs=runs)
    marks = ["or less"] if kib <= LEAST_GROWTH_KIB else []
    return point.measured([[max(kib, LEAST_GROWTH_KIB)]], marks=marks, runs=runs)


def _image(job: Job, bench: Bench, point: Point) -> Measurement:
    """A projector that a build cannot load must not take the other tests with it."""
    path, run = Path(job.model.path or "").with_name(str(point.params["projector"])), len(bench.runs)
    session = None
    try:
        with _server(
            bench, point, IMAGE, {"context": _IMAGE_CONTEXT, "mmproj": bench.inside(path)}
        ) as loaded:
            session = loaded()
            return _judged(session, point, chat.check_image, [run])
    except JobFailed as failure:
        if session or failure.status not in _CANNOT_LOAD:
            raise
        return _lacking(point, failure.reason, range(run, len(bench.runs)))
