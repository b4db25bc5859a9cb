"""One environment's llama.cpp: its programs, what they accept, and which device to ask for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpubench_ops.errors import JobFailed
from gpubench_ops.home import state_folder, write_atomically
from gpubench_ops.host.supervisor import Command, Finished, Supervisor
from gpubench_ops.llama.backends import backend_of
from gpubench_ops.llama.dialect import COMPLETION_PROGRAMS, own_settings
from gpubench_ops.llama.logs.devices import ListedDevice, parse_device_list
from gpubench_ops.llama.logs.facts import parse_build
from gpubench_ops.llama.logs.failures import classify
from gpubench_ops.llama.placement import VENDOR_NAMES
from gpubench_ops.llama.settings import SETTINGS, Settings
from gpubench_ops.records import Environment, Scalar, Status, content_id

_QUESTION_TIMEOUT_S = 120
# The checksum covers the libraries too, since a rebuild may change only those. Debian's BusyBox has no cksum.
_FIND_PROGRAMS = """folder=$1; shift
for name in "$@"; do
  path=$(command -v "$folder$name") || continue
  stamp=$(stat -Lc '%n %s %y' "${path%/*}"/*llama* "${path%/*}"/../lib*/libllama* 2>/dev/null |
    { cksum || md5sum; } 2>/dev/null | tr ' ' -)
  echo "program $name $stamp $path"
done
[ -z "$LD_LIBRARY_PATH" ] || echo "has a library path"
"""


@dataclass(frozen=True)
class Program:
    path: str  # inside the environment
    stamp: str


class LlamaInstall:
    def __init__(
        self,
        supervisor: Supervisor,
        environment: Environment,
        built: Path | None,
        *,
        circumstances: object,
        programs: Sequence[str] = (),
    ) -> None:
        """Looks for llama-bench, llama-completion, the environment's programs and any further ones.

        Answers are cached on disk until the programs or the `circumstances`, such as the driver, change.
        With None for them, the programs are asked every time.
        """
        self._supervisor = supervisor
        self._environment = environment
        self._circumstances = circumstances
        self.mounts = [built] if built else []
        self._folder = supervisor.launcher.inside(built) if built else environment.bin_dir
        names = dict.fromkeys(["llama-bench", *COMPLETION_PROGRAMS, *environment.programs, *programs])
        found = self._run(
            ["sh", "-c", _FIND_PROGRAMS, "sh", f"{self._folder}/" if self._folder else "", *names]
        )
        if not found.ok:
            raise JobFailed(found.run.status, found.reason)
        lines = re.findall(r"^program (\S+) (\S+) (.+?)\r?$", found.stdout, re.MULTILINE)
        self.programs = {name: Program(path, stamp) for name, stamp, path in lines}
        # That path comes before the programs' own, and may hold another llama.cpp's libraries. Whoever sets it in
        # the config beside a `bin_dir` means it.
        is_meant = not built and "LD_LIBRARY_PATH" in environment.place.variables
        supervisor.libraries = self._folder if "has a library path" in found.stdout and not is_meant else None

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
        # llama-bench has no --version.
        teller = next((p for name, p in self.programs.items() if name != "llama-bench"), None)
        build = parse_build(self._ask(teller, "--version")) if teller else None
        return build.commit if build else None

    def devices(self) -> list[ListedDevice] | None:
        """Returns the GPUs that llama.cpp sees, or None if this build cannot list them."""
        lister = next((p for p in self.programs.values() if "--list-devices" in self.help(p)), None)
        return parse_device_list(self._ask(lister, "--list-devices")) if lister else None

    def device(self) -> str | None:
        """Returns llama.cpp's names for the job's GPUs, where there is a choice. Its first device may be an iGPU."""
        environment, gpu = self._environment, self._supervisor.gpu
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
        return [*completion, *(p for name, p in self.programs.items() if name not in COMPLETION_PROGRAMS)]

    def program(self, wanted: str) -> Program:
        """Returns a program, or raises JobFailed. In older builds, llama-cli stands in for llama-completion."""
        names = COMPLETION_PROGRAMS if wanted == "llama-completion" else (wanted,)
        for name in names:
            if name in self.programs:
                return self.programs[name]
        where = f"in {self._folder}" if self._folder else "on the environment's PATH"
        raise JobFailed(Status.ENVIRONMENT_ERROR, f"no {' or '.join(names)} {where}")

    def _run(self, argv: Sequence[str]) -> Finished:
        command = Command(
            argv, argv[0], _QUESTION_TIMEOUT_S, mounts=self.mounts, judge=classify, sampled=False
        )
        return self._supervisor.run(command)

    def _ask(self, program: Program, flag: str, expected: str = "") -> str:
        key = content_id(program, flag, self._environment.place.model_dump(), self._circumstances)
        cached = state_folder("cache", "llama") / key
        if cached.exists():
            return cached.read_text()
        answer = self._run([program.path, flag])
        answer.raise_if_interrupted()
        if not re.search(expected, answer.text):
            status = Status.ENVIRONMENT_ERROR if answer.ok else answer.run.status
            raise JobFailed(status, f"{program.path} {flag}: {answer.run.detail or 'no usage was printed'}")
        # A GPU that is missing now may be back tomorrow.
        lasting = answer.ok and (flag != "--list-devices" or parse_device_list(answer.text))
        if lasting and self._circumstances is not None:
            write_atomically(cached, answer.text)
        return answer.text
