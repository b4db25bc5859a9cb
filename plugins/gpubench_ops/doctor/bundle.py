"""What somebody can send us of their machine, as a fixture. Only listed files go in, and no name of theirs."""

import io
import json
import re
import socket
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import psutil

from gpubench_ops.doctor.check import Check
from gpubench_ops.home import write_atomically
from gpubench_ops.host.gpus.drm_clients import fdinfo_files
from gpubench_ops.host.machine import machine_fingerprint
from gpubench_ops.host.secrets import hide_in_command
from gpubench_ops.reports.answer import without_folders

_OF_A_CARD = """
    uevent vendor device product_name gpu_busy_percent gpu_metrics mem_busy_percent mem_info_* pp_dpm_sclk
    power_dpm_force_performance_level power/runtime_status fw_version/* drm/renderD*/dev
    hwmon/*/name hwmon/*/temp* hwmon/*/power1_* hwmon/*/freq1_* hwmon/*/energy1_input
""".split()  # noqa: SIM905
_OF_THE_MACHINE = (
    "sys/class/kfd/kfd/topology/nodes/*/properties",
    "sys/class/kfd/kfd/topology/nodes/*/gpu_id",
    "sys/class/kfd/kfd/proc/*/queues/*/gpuid",
    "sys/module/amdgpu/version",
    "proc/meminfo",
)
_IDENTIFYING = re.compile(rb"^(?:unique_id|hive_id) .*\n", re.MULTILINE)
_OF_A_CLIENT = re.compile(r"^(?:drm|amd)-(?!client-name).*\n", re.MULTILINE)


def _machine_files(root: Path) -> Iterator[tuple[str, bytes]]:
    cards = (card for card in (root / "sys/class/drm").glob("card*") if card.name[4:].isdecimal())
    paths = [path for card in cards for pattern in _OF_A_CARD for path in (card / "device").glob(pattern)]
    for path in (*paths, *(path for pattern in _OF_THE_MACHINE for path in root.glob(pattern))):
        with suppress(OSError):
            yield str(path.relative_to(root)), _IDENTIFYING.sub(b"", path.read_bytes())
    pids = (int(path.name) for path in (root / "proc").glob("[0-9]*"))
    for number, path in enumerate(file for pid in pids for file in fdinfo_files(root / "proc", pid)):
        with suppress(OSError):
            yield (
                f"fdinfo/{number}.txt",
                "".join(_OF_A_CLIENT.findall(path.read_text(errors="replace"))).encode(),
            )


def _redacted(text: str, names: Iterable[str]) -> bytes:
    text = without_folders(hide_in_command([text])[0])
    text = re.sub(r"GPU-[0-9a-f-]{8,}", "GPU-***", text)
    for name in filter(None, names):
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "***", text)
    return text.encode()


def write_bundle(path: Path, checks: Sequence[Check], logs: Path, host: str, root: Path = Path("/")) -> None:
    """Its `sys` and `proc` folders are laid out like the machine's, so that a test can take it for one."""
    names = (host, socket.gethostname(), socket.gethostname().partition(".")[0], psutil.Process().username())
    summary = {
        "machine": machine_fingerprint(),
        "self_test": list(map(asdict, checks)),
    }
    files = dict(_machine_files(root)) | {"doctor.json": _redacted(json.dumps(summary, indent=1), names)}
    for log in sorted(logs.glob("*/*.log")):
        files[f"self-test/{log.relative_to(logs)}"] = _redacted(log.read_text(errors="replace"), names)
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    write_atomically(path, packed.getvalue())
