"""What every build shares: the cache, the host's lock, and the memory of a build that has just failed."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from gpubench_ops.errors import BuildFailed
from gpubench_ops.home import write_atomically
from gpubench_ops.host.privacy.mask import mask_of_command
from gpubench_ops.host.supervisor import Command, Supervisor, supervise
from gpubench_ops.llama.build import cache as build_cache
from gpubench_ops.llama.build.cache import Build
from gpubench_ops.records import Environment, Place, Recipe, Revision, Run, Status, content_id

Tools = TypeVar("Tools")


class CachedBuilder(ABC, Generic[Tools]):
    """Gives the build of a revision for an environment, from the cache if it is there."""

    def __init__(
        self,
        environment: Environment,
        revision: Revision,
        log_folder: Path,
        *,
        check_in: Callable[[], None] = lambda: None,
    ) -> None:
        self.runs: list[Run] = []
        self._environment = environment
        self._recipe = environment.recipe or Recipe(source=revision.source)
        self._revision = revision
        self._log_folder = log_folder
        self._check_in = check_in

    @property
    @abstractmethod
    def _place(self) -> Place: ...

    @abstractmethod
    def _find_tools(self, supervisor: Supervisor) -> tuple[Tools, str]:
        """Returns the place's tools, and an id of all but the commit that decides what they build."""

    @abstractmethod
    def _build(self, supervisor: Supervisor, tools: Tools, setup: str, key: str) -> Build:
        """Builds the revision into the cache, under `key`."""

    def _keys(self, setup: str) -> list[str]:
        """Returns the keys of the cached builds that would serve. A new one is stored under the first."""
        return [content_id(self._revision.commit, setup)]

    def ensure(self, *, retry: bool = False) -> Build:
        """Returns the build, and compiles it if it is not cached.

        A build that just failed fails again at once, with its log, unless `retry` is set.
        """
        with supervise(self._place, None, whole_host=False, check_in=self._check_in) as supervisor:
            tools, setup = self._find_tools(supervisor)
        keys = self._keys(setup)
        key = keys[0]
        if build := next(filter(None, map(build_cache.find, keys)), None):
            return build
        with supervise(self._place, None, whole_host=True, check_in=self._check_in) as supervisor:
            if build := next(filter(None, map(build_cache.find, keys)), None):
                return build
            if not retry and (failure := build_cache.recent_failure(key)):
                self._fail_as_before(*failure)
            supervisor.launcher.prepare()
            self._log_folder.mkdir(parents=True, exist_ok=True)
            return self._build(supervisor, tools, setup, key)

    def _fail_as_before(self, reason: str, text: str) -> None:
        write_atomically(self._log_folder / "build.log", text)
        self.runs.append(Run(label="build", status=Status.BUILD_FAILED, detail=reason, log="build.log"))
        raise BuildFailed(reason)

    def _step(self, supervisor: Supervisor, command: Command, key: str) -> None:
        finished = supervisor.run(command)
        self.runs.append(finished.run)
        finished.raise_if_interrupted()
        if not finished.ok:
            mask = supervisor.mask | mask_of_command(self._recipe.command)
            build_cache.store_failure(key, mask(finished.reason), mask(finished.text))
            raise BuildFailed(finished.reason)
