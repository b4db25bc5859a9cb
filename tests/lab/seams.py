"""Puts the world in place of what is outside the product: processes, builds, git, the route and the clock.

The quality gate passes everything here, because Great Expectations is too slow to run for each result.
"""

import json
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta
from itertools import pairwise, takewhile
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast
from unittest.mock import patch

from gpubench_ops.alerts import outbox
from gpubench_ops.errors import JobFailed
from gpubench_ops.host.supervisor import Command, Finished
from gpubench_ops.llama import kept
from gpubench_ops.llama.build import git_mirror
from gpubench_ops.llama.install import Program
from gpubench_ops.night import environments, running, spool
from gpubench_ops.night.host_state import HostState
from gpubench_ops.quality import gate
from gpubench_ops.records import Fingerprint, Job, Purpose, Result, Revision, Run, Status, base
from gpubench_ops.runner import attempt as attempts
from gpubench_ops.runner import host_room
from gpubench_ops.runner.attempt import attempt
from gpubench_ops.runner.bench import Bench
from gpubench_ops.runner.registry import all_suites
from tests.lab.world import Commit, Message, Series, World

_FLAGS = "model output repetitions n-prompt n-gen ubatch-size flash-attn mmap n-gpu-layers device verbose"
_HELP = "\n".join(f"  --{flag} <x>" for flag in _FLAGS.split())
_LLAMA_BENCH = Program("llama-bench", "simulated")
_UNPAUSED = HostState()
_TICK = timedelta(microseconds=1)


class _Install:
    """A llama.cpp that has llama-bench alone."""

    bench, mounts = _LLAMA_BENCH, ()

    @property
    def completion(self) -> Program:
        raise JobFailed(Status.ENVIRONMENT_ERROR, "no llama-completion")

    def own_settings(self, program: Program, flags: dict[str, Any]) -> dict[str, Any]:
        return dict(flags)

    def device(self) -> None:
        return None

    def help(self, program: Program) -> str:
        return _HELP


class _Supervisor:
    """Plays llama-bench at one commit: it reads the command line, takes its time, and prints its rows."""

    gpu = None
    launcher = SimpleNamespace(inside=str)

    def __init__(self, world: World, job: Job, commit: Commit, check_in: Callable[[], None]) -> None:
        self._world, self._job, self._commit, self.check_in = world, job, commit, check_in

    def run(self, command: Command) -> Finished:
        argv = list(map(str, command.argv))
        flags = dict(pairwise(argv))
        tests = [
            Series(self._job.model.name, f"{kind}{flags[flag]}")
            for kind, flag in (("pp", "--n-prompt"), ("tg", "--n-gen"))
            if flags[flag] != "0"
        ]
        world, started = self._world, self._world.now
        rows, errors, exit_code, seconds = self._play(tests, int(flags["--repetitions"]))
        stdout = "".join(f"{row}\n" for row in rows)
        try:
            _spend(world, seconds, self._job, self.check_in)
            status, detail = command.judge(errors, exit_code) if exit_code else (Status.OK, None)
            self._note(tests, len(rows))
        except JobFailed as ending:
            status, detail = ending.status, ending.reason
        wall_s = (world.now - started).total_seconds()
        world.tonight.processes += 1
        world.tonight.gpu_s += wall_s
        run = Run(label=command.label, status=status, detail=detail, exit_code=exit_code, wall_s=wall_s)
        return Finished(run, errors + stdout, stdout)

    def _play(self, tests: list[Series], samples: int) -> tuple[list[str], str, int, float]:
        """Returns the process's rows, its other output, its exit code and its seconds."""
        world, chance, noise = self._world, self._world.chance, self._world.setup.noise
        seconds, loaded = world.setup.load_s[self._job.model.name], "llama_context: constructing\n"
        if (failure := self._commit.failure(tests[0])) and failure.kind == "load":
            return [], "main: error: failed to load model\n", 1, seconds / 10
        unlucky = chance.choice(tests) if chance.uniform(0, 100) < noise.crashes else None
        outlier = chance.uniform(0.7, 0.9) if chance.uniform(0, 100) < noise.outliers else 1
        rows: list[str] = []
        for series in tests:
            failure = self._commit.failure(series)
            if series == unlucky or (failure and chance.uniform(0, 100) < failure.pct):
                return rows, f"{loaded}Segmentation fault\n", -11, seconds
            speed = world.process_speed(self._commit, series) * outlier
            speeds = [speed * chance.lognormvariate(0, noise.sample / 100) for _ in range(samples)]
            seconds += sum(int(series.test[2:]) / one for one in speeds)
            row = {"test": series.test, "avg_ts": sum(speeds) / samples, "samples_ts": speeds}
            rows.append(json.dumps({**row, "build_commit": self._commit.id}))
        return rows, loaded, 0, seconds

    def _note(self, tests: list[Series], finished: int) -> None:
        world, failure = self._world, self._commit.failure(tests[0])
        tried = world.of(tests[0].model) if failure and failure.kind == "load" else tests[: finished + 1]
        world.tried |= {(self._commit.id, series) for series in tried}
        world.measured |= {(self._commit.id, series) for series in tests[:finished]}
        if self._job.purpose is Purpose.NIGHTLY and self._commit is world.head:
            world.tonight.tried.update(tried)
            world.tonight.measured.update(tests[:finished])


def _spend(world: World, seconds: float, job: Job, check_in: Callable[[], None]) -> None:
    """Lets time pass. The real supervisor checks in every second, so a deadline ends a process on the spot."""
    end = world.now + timedelta(seconds=seconds)
    if job.deadline and job.deadline < end:
        world.now = max(world.now, job.deadline)
        check_in()
    world.now = end


class Seams:
    """Holds the world that the product sees while `installed`."""

    world: World

    @contextmanager
    def installed(self) -> Iterator[None]:
        replaced: list[tuple[object, str, object]] = [
            (base, "datetime", SimpleNamespace(now=self._now)),
            (base, "uuid", SimpleNamespace(uuid4=lambda: uuid.UUID(int=self.world.ids.getrandbits(128)))),
            (running, "measure", self._measure),
            (environments, "build", self._build),
            (environments.Surveys, "of", lambda surveys, job: self._survey(job)),
            (git_mirror, "git", self._git),
            (gate, "quarantine", lambda results: {}),
            (outbox, "send", self._send),
            # These only save time: nothing here has a secret, fills the disk or pauses the host.
            (attempts, "concealed", lambda result, folder: result),
            (spool, "concealed", lambda result, folder: result),
            (attempts, "_reserve_room", lambda folder: None),
            (host_room, "room_mib", lambda bench: None),
            (running, "read_host_state", lambda host: _UNPAUSED),
            (kept, "has_copy", self._has_copy),
            (git_mirror.GitMirror, "reverted", lambda mirror, *commits: self._reverted(mirror, *commits)),
        ]
        with ExitStack() as stack:
            for owner, name, stand_in in replaced:
                stack.enter_context(patch.object(owner, name, stand_in))
            for name in ("os.fsync", "os.posix_fallocate"):
                stack.enter_context(patch(name, lambda *arguments: None))
            yield

    def _now(self, zone: object) -> datetime:
        self.world.now += _TICK  # as on a real clock, no two things happen at once
        return self.world.now

    def _has_copy(self, environment: object, build: str) -> bool:
        return build in self.world.kept

    def _survey(self, job: Job) -> dict[str, str]:
        own = {} if job.environment.build else {"build": self.world.head.id}
        machine = self.world.machine
        return {"driver": machine.driver, "kernel": machine.kernel, "variables": "none", **own}

    def _reverted(self, mirror: git_mirror.GitMirror, commit: str, onto: str) -> Revision | None:
        made = self.world.reverted(self._named(commit), self._named(onto))
        return mirror.revision(made.id) if made else None

    def _send(
        self, settings: object, route: str, severity: str, title: str, body: str, alert: object = None
    ) -> str | None:
        world = self.world
        if not world.route_is_up:
            return "the route is down"
        world.messages.append(Message(world.night, severity, title, body))
        world.say(f"message ({severity}): {title}")
        return None

    def _ensure_built(self, job: Job, check_in: Callable[[], None]) -> Commit:
        world = self.world
        if job.revision is None:
            raise JobFailed(Status.BUILD_FAILED, job.source_error or "the environment has no source")
        commit = world.commits[job.revision.commit]
        if commit.id not in world.built:
            _spend(world, world.setup.build_s, job, check_in)
            world.built.add(commit.id)
        if not commit.builds:
            world.tried |= {(commit.id, series) for series in world.series}
            if job.purpose is Purpose.NIGHTLY:
                world.tonight.tried.update(world.series)
            raise JobFailed(Status.BUILD_FAILED, "ggml.c:1: error: expected ';'")
        return commit

    def _build(self, job: Job, results: Path, check_in: Callable[[], None]) -> Result:
        with attempt(job, results) as this:
            this.fingerprint = Fingerprint(build=self._ensure_built(job, check_in).id)
        return this.result

    def _commit_for(self, job: Job, check_in: Callable[[], None]) -> Commit:
        world = self.world
        if job.revision or job.source_error:
            return self._ensure_built(job, check_in)
        if job.kept is None:
            world.kept.add(world.head.id)
            return world.head
        if job.kept not in world.kept:
            raise JobFailed(Status.ENVIRONMENT_ERROR, f"there is no kept copy of {job.kept}")
        return world.commits[job.kept]

    def _measure(
        self,
        job: Job,
        results: Path,
        *,
        ready: Callable[[None], None] = lambda gpu: None,
        check_in: Callable[[], None] = lambda: None,
    ) -> Result:
        """Runs the real suite, and writes the real result file, around simulated processes."""
        suite = all_suites()[job.suite]
        with attempt(job, results) as this:
            commit = self._commit_for(job, check_in)
            ready(None)
            this.start_clock()
            supervisor = _Supervisor(self.world, job, commit, check_in)
            bench = this.bench = Bench(job, cast(Any, supervisor), this.folder, this.folder)
            bench.llama = cast(Any, _Install())
            fields = {**self._survey(job), "build": commit.id, "model_hash": job.model.name}
            bench.fingerprint = Fingerprint.from_flat(fields)
            suite.measure(job, suite.settings_type.model_validate(job.settings), bench)
        return this.result

    def _git(self, folder: Path, command: str, *arguments: str) -> str:
        """Answers the git commands that the real GitMirror gives."""
        if command in ("init", "config"):
            (folder / "HEAD").touch()
            (folder / "FETCH_HEAD").touch()
        elif command == "fetch":
            if not self.world.fetch_works:
                raise JobFailed(Status.BUILD_FAILED, "git fetch: fatal: unable to access the repository")
        elif command == "cat-file":
            self._named(arguments[-1])
            return "commit"
        elif command == "log":
            return self._git_log(*arguments)
        else:
            raise NotImplementedError(f"the simulated git has no `{command}`")
        return ""

    def _named(self, name: str) -> Commit:
        commits = self.world.commits
        if name.startswith("refs/"):
            return self.world.head
        if found := commits.get(name) or next((c for c in commits.values() if c.id.startswith(name)), None):
            return found
        raise JobFailed(Status.BUILD_FAILED, f"git: not a valid object name {name}")

    def _git_log(self, layout: str, *arguments: str) -> str:
        *options, span, _ = arguments
        start, _, end = span.rpartition("..")
        found = [self._named(end)]
        if "-1" not in options:
            older = set(self.world.ancestry(self._named(start))) if start else set()
            found = list(takewhile(lambda commit: commit not in older, self.world.ancestry(found[0])))
        line = layout.removeprefix("--format=").replace("%x00", "\0")
        return "\n".join(
            line.replace("%H", commit.id)
            .replace("%P", " ".join(filter(None, [commit.parent, commit.merged])))
            .replace("%cI", commit.at.isoformat())
            .replace("%s", commit.subject)
            for commit in (found[::-1] if "--reverse" in options else found)
        )
