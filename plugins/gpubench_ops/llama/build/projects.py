"""Builds a project of the user's with its own command, and chooses the builder for a job."""

import logging
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpubench_ops.errors import BadEnvironment
from gpubench_ops.home import state_folder
from gpubench_ops.host.privacy.commands import line_of, name_and_hash
from gpubench_ops.host.supervisor import Command, Supervisor
from gpubench_ops.llama.build import cache as build_cache
from gpubench_ops.llama.build.builder import Builder
from gpubench_ops.llama.build.cache import Build
from gpubench_ops.llama.build.cached_builder import CachedBuilder
from gpubench_ops.llama.build.failures import classify_build
from gpubench_ops.llama.build.source import check_out
from gpubench_ops.llama.build.toolchain import EXTEND_PATH, with_our_tools
from gpubench_ops.records import Environment, Place, Revision, content_id

log = logging.getLogger(__name__)

# The command may use any of these. After an upgrade both sides of a pair must be built again, or the new compiler's
# effect would be blamed on the first commit that it compiled.
_ASK = rf"""{EXTEND_PATH}
[ -d "$1" ] && echo "has folder"
for tool in "${{CC:-cc}}" "${{CXX:-c++}}" clang rustc nvcc hipcc icpx swiftc javac; do
  command -v "$tool" >/dev/null && echo "tool $("$tool" --version 2>&1 | grep -m1 '[0-9]\.[0-9]')"
done
for tool in go zig; do command -v $tool >/dev/null && echo "tool $tool $($tool version 2>&1)"; done
env | grep -E '^(C|CXX|CPP|LD|CUDA|HIP|RUST|GO)FLAGS=' | sed 's/^/tool /'
true"""


class ProjectBuilder(CachedBuilder[str]):
    """Each commit is built where it will run, since a build may hold its own absolute paths."""

    @property
    def _place(self) -> Place:
        return with_our_tools(self._environment.place)

    def _find_tools(self, supervisor: Supervisor) -> tuple[str, str]:
        image = supervisor.launcher.prepare()
        answer = supervisor.script_output(_ASK, state_folder("builds"), label="toolchain")
        if "has folder" not in answer:
            raise BadEnvironment(
                f"{self._environment.label} does not see {state_folder('builds')}: mount it there"
            )
        tools = re.findall(r"^tool (.+?)\r?$", answer, re.MULTILINE) if self._recipe.command else []
        inside = supervisor.launcher.inside(state_folder("builds"))
        setup = content_id(self._recipe.command, tools, image, inside, self._environment.place.variables)
        return "; ".join(tools) or "none", setup

    def _build(self, supervisor: Supervisor, tools: str, setup: str, key: str) -> Build:
        log.info("Building %s %s", self._revision.source.project, self._revision.commit[:17])
        started, entry, words = time.monotonic(), build_cache.entry_folder(key), self._recipe.command
        shutil.rmtree(entry, ignore_errors=True)
        tree = entry / build_cache.PROJECT_TREE
        tree.mkdir(parents=True)
        try:
            check_out(self._revision, tree)
            if words:
                command = Command(
                    words,
                    "build",
                    timeout_s=self._recipe.timeout_s,
                    # Otherwise the build would find whatever repository holds the state folder.
                    variables={"GIT_CEILING_DIRECTORIES": supervisor.launcher.inside(entry)},
                    cwd=tree,
                    log_path=self._log_folder / "build.log",
                    judge=classify_build,
                    sampled=False,
                )
                self._step(supervisor, command, key)
            build = Build(
                commit=self._revision.commit,
                options=name_and_hash(line_of(words)) if words else "none",
                toolchain=tools,
                bin_dir=tree,
                build_s=time.monotonic() - started,
            )
            return build_cache.store_in_place(key, build)
        except BaseException:
            shutil.rmtree(entry, ignore_errors=True)
            raise
        finally:
            build_cache.trim(keep=(entry,))


def builder_for(
    environment: Environment, revision: Revision, log_folder: Path, *, check_in: Callable[[], None]
) -> CachedBuilder[Any]:
    return (ProjectBuilder if environment.project else Builder)(
        environment, revision, log_folder, check_in=check_in
    )
