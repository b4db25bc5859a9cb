"""One environment's llama.cpp: its programs, what they accept, and which device to ask for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath

from gpubench_ops.errors import JobFailed
from gpubench_ops.home import state_folder, write_atomically
from gpubench_ops.host.place_files import PlaceFiles
from gpubench_ops.host.supervisor import Command, Finished, Supervisor
from gpubench_ops.llama.backends import backend_of
from gpubench_ops.llama.dialect import COMPLETION_PROGRAMS, own_settings
from gpubench_ops.llama.linkage import (
    LIST_SCRIPT,
    Launch,
    Linkage,
    describe_libraries,
    parse_linkage,
    read_linkage,
)
from gpubench_ops.llama.logs.devices import ListedDevice, parse_device_list
from gpubench_ops.llama.logs.facts import parse_build
from gpubench_ops.llama.logs.failures import classify
from gpubench_ops.llama.logs.loader import TRACING_VARIABLES, wrapped_program
from gpubench_ops.llama.logs.text import plain
from gpubench_ops.llama.placement import VENDOR_NAMES
from gpubench_ops.llama.settings import SETTINGS, Settings
from gpubench_ops.records import Environment, Scalar, Status, content_id

BACKEND_OPS, EXPORT_GRAPH_OPS = TEST_PROGRAMS = "test-backend-ops", "test-export-graph-ops"
_QUESTION_TIMEOUT_S = 120
# The checksum covers the libraries too, since a rebuild may change only those. Debian's BusyBox has no cksum.
# It leaves the arguments for LIST_SCRIPT.
_FIND_PROGRAMS = """at=$1 first=$2; shift 2
for name in "$@"; do
  shift
  path=$(command -v "$at$name") || continue
  stamp=$(stat -Lc '%n %s %y' "${path%/*}"/*llama* "${path%/*}"/../lib*/libllama* 2>/dev/null |
    { cksum || md5sum; } 2>/dev/null | tr ' ' -)
  echo "found $name $stamp $path"
  set -- "$@" "$name" "$path" ""
done
set -- "${LD_LIBRARY_PATH:+$first}" "$@"
[ -z "$LD_LIBRARY_PATH" ] || echo "has a library path"
"""


@dataclass(frozen=True)
class Program:
    path: str  # inside the environment
    stamp: str


def harmless_flag(program: str) -> str:
    """Returns a flag with which a program starts and loads no model. llama-bench has no --version."""
    return {"llama-bench": "--help", BACKEND_OPS: "--list-ops"}.get(program, "--version")


def _spellings(program: str) -> Sequence[str]:
    return COMPLETION_PROGRAMS if program == "llama-completion" else (program,)


class LlamaInstall:
    def __init__(
        self,
        supervisor: Supervisor,
        environment: Environment,
        built: Path | None,
        *,
        circumstances: object,
        programs: Sequence[str] = (),
        linkage: Linkage | None = None,
    ) -> None:
        """Looks for llama-bench, llama-completion, the environment's programs and any further ones.

        Answers are cached on disk until the programs or the `circumstances`, such as the driver, change.
        With None for them, the programs are asked every time.
        """
        self._supervisor = supervisor
        self.environment = environment
        self.circumstances = circumstances
        self._wanted = programs
        self.mounts = [built] if built else []
        self.files = PlaceFiles(supervisor, self.mounts)
        self._folder = supervisor.launcher.inside(built) if built else environment.bin_dir
        # An LD_LIBRARY_PATH comes before the programs' own, and may hold another llama.cpp's libraries. Whoever sets
        # it in the config beside a `bin_dir` means it.
        is_meant = not built and "LD_LIBRARY_PATH" in environment.place.variables
        first = None if is_meant else self._folder
        names = dict.fromkeys(["llama-bench", *COMPLETION_PROGRAMS, *environment.programs, *programs])
        # One script does both, since entering a toolbox takes most of a second.
        script = _FIND_PROGRAMS if linkage else f"{_FIND_PROGRAMS}{LIST_SCRIPT}\ntrue"
        found = self._run(
            ["sh", "-c", script, "sh", f"{self._folder}/" if self._folder else "", first or "", *names]
        )
        found.raise_if_interrupted()
        if found.run.exit_code != 0:
            raise JobFailed(found.run.status, found.reason)
        text = plain(found.stdout)
        lines = re.findall(r"^found (\S+) (\S+) (.+)$", text, re.MULTILINE)
        self.programs = {name: Program(path, stamp) for name, stamp, path in lines}
        self._listed = linkage or parse_linkage(self.files, text)
        supervisor.libraries = first if "has a library path" in text else None

    def in_folder(self, folder: Path, linkage: Linkage) -> "LlamaInstall":
        """Returns the llama.cpp in a folder of the host's, whose linkage is known, to run in this one's place."""
        return LlamaInstall(
            self._supervisor,
            self.environment,
            folder,
            circumstances=self.circumstances,
            programs=self._wanted,
            linkage=linkage,
        )

    @cached_property
    def linkage(self) -> Linkage:
        """What each program loads. For a wrapper script, that is what the program behind it loads."""
        scripts = [name for name, linked in self._listed.items() if linked.is_script]
        return {**self._listed, **(self._behind(scripts) if scripts else {})}

    def _behind(self, scripts: Sequence[str]) -> Linkage:
        """Traces one script, and takes the others to start its program's neighbours."""
        first = scripts[0]
        wrapped = wrapped_program(
            self._ask(self.programs[first], harmless_flag(first), variables=TRACING_VARIABLES)
        )
        if wrapped is None:
            return {}
        real = PurePosixPath(wrapped[0])
        paths = {name: str(real.with_name(real.name.replace(first, name))) for name in scripts}
        return read_linkage(self.files, Launch(paths, wrapped[1]))

    def libraries(self, programs: Sequence[str]) -> str | None:
        """Returns the fingerprint's `libraries` for a job that runs these programs."""
        names = {name for wanted in programs for name in self._names_for(wanted)[:1]}
        return describe_libraries(self.files, [one for name, one in self.linkage.items() if name in names])

    @property
    def bench(self) -> Program:
        return self.program("llama-bench")

    @property
    def completion(self) -> Program:
        return self.program("llama-completion")

    def help(self, program: Program) -> str:
        return self._ask(program, "--help", expected=r"--model")

    def commit(self) -> str | None:
        """Returns the commit that the programs report."""
        teller = next((name for name in self.programs if harmless_flag(name) == "--version"), None)
        if teller is None:
            return None
        # A wrapper script stays the same when the program behind it is replaced.
        program = replace(
            self.programs[teller], stamp=content_id(self.programs[teller], self.linkage.get(teller))
        )
        build = parse_build(self._ask(program, "--version"))
        return build.commit if build else None

    def devices(self) -> list[ListedDevice] | None:
        """Returns the GPUs that llama.cpp sees, or None if this build cannot list them."""
        programs = (program for name, program in self.programs.items() if name not in TEST_PROGRAMS)
        lister = next((p for p in programs if "--list-devices" in self.help(p)), None)
        return parse_device_list(self._ask(lister, "--list-devices")) if lister else None

    def device(self) -> str | None:
        """Returns llama.cpp's names for the job's GPUs, where there is a choice. Its first device may be an iGPU."""
        environment, gpu = self.environment, self._supervisor.gpu
        if environment.device or environment.backend == "cpu":
            return environment.device
        listed, gpus = self.devices() or [], [member.identity for member in gpu.members] if gpu else []
        wanted = len(gpus) or 1
        ours = [one for one in listed if backend_of(one.id, environment.backend) == environment.backend]
        if len(listed) <= wanted or not ours:
            return None  # the run's own log will show where the model went
        if len(ours) > wanted and gpus:
            names = (
                re.escape(g.name) if g.vendor == "nvidia" else VENDOR_NAMES.get(g.vendor, "") for g in gpus
            )
            pattern = "|".join(names)
            ours = [device for device in ours if re.search(pattern, device.name)]
        if len(ours) != wanted:
            choices = ", ".join(f"{device.id} ({device.name})" for device in listed)
            count = "one" if wanted == 1 else wanted
            raise JobFailed(
                Status.ENVIRONMENT_ERROR, f"set the environment's `device` to {count} of: {choices}"
            )
        return ",".join(device.id for device in ours)

    def own_settings(self, program: Program, flags: Settings) -> dict[str, Scalar]:
        """Returns those of a preset's flags that a program takes. Raises UnsupportedFlag if no program takes one."""
        others = (self.help(other) for other in self._asked_about_flags() if other != program)
        own = own_settings(self.help(program), others, flags) if flags else {}
        # llama-bench got some flags months after the other programs. Without one, its numbers are of another series.
        return own | {
            n: v for n, v in flags.items() if n in SETTINGS and program == self.programs.get("llama-bench")
        }

    def _asked_about_flags(self) -> list[Program]:
        completion = [self.completion] if self.programs.keys() & COMPLETION_PROGRAMS else []
        others = (
            p for name, p in self.programs.items() if name not in (*COMPLETION_PROGRAMS, *TEST_PROGRAMS)
        )
        return [*completion, *others]

    def program(self, wanted: str) -> Program:
        """Returns a program, or raises JobFailed. In older builds, llama-cli stands in for llama-completion."""
        if found := self._names_for(wanted):
            return self.programs[found[0]]
        where = f"in {self._folder}" if self._folder else "on the environment's PATH"
        raise JobFailed(Status.ENVIRONMENT_ERROR, f"no {' or '.join(_spellings(wanted))} {where}")

    def _names_for(self, wanted: str) -> list[str]:
        return [name for name in _spellings(wanted) if name in self.programs]

    def _run(self, argv: Sequence[str], variables: Mapping[str, str] | None = None) -> Finished:
        command = Command(
            argv,
            argv[0],
            _QUESTION_TIMEOUT_S,
            variables=variables or {},
            mounts=self.mounts,
            judge=classify,
            sampled=False,
        )
        return self._supervisor.run(command)

    def _ask(
        self, program: Program, flag: str, expected: str = "", variables: Mapping[str, str] | None = None
    ) -> str:
        key = content_id(program, flag, variables, self.environment.place.model_dump(), self.circumstances)
        cached = state_folder("cache", "llama") / key
        if cached.exists():
            return cached.read_text()
        answer = self._run([program.path, flag], variables)
        answer.raise_if_interrupted()
        if not re.search(expected, answer.text):
            status = Status.ENVIRONMENT_ERROR if answer.ok else answer.run.status
            raise JobFailed(status, f"{program.path} {flag}: {answer.run.detail or 'no usage was printed'}")
        # A GPU that is missing now may be back tomorrow.
        lasting = answer.ok and (flag != "--list-devices" or parse_device_list(answer.text))
        if lasting and self.circumstances is not None:
            write_atomically(cached, answer.text)
        return answer.text
