"""Stands in for a ROCm Python, to inject faults. A configuration's name says what goes wrong."""

import json
import os
import sys
import time
from pathlib import Path

from gpubench_ops.filelock import try_lock

LOGGED = "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv"


def write(text):
    with Path(sys.argv[3]).open("a") as file:
        file.write(f"{text}\n")


def report(**fields):
    write(f"gpubench-conv: {json.dumps(fields)}")


def held_locks():
    for path in sorted(Path(os.environ["GPUBENCH_LOCK_DIR"]).glob("gpu-*.lock")):
        with try_lock(path) as free:
            if not free:
                yield path.stem


if __name__ == "__main__":
    report(torch="0+rocm", torchvision="0")
    for config in json.loads(Path(sys.argv[2]).read_text()):
        name = config["name"]
        report(start=name)
        seen = {
            "gpu": os.environ.get("ROCR_VISIBLE_DEVICES"),
            "pid": os.getpid(),
            "locks": list(held_locks()),
        }
        Path(os.environ["SEEN"], name).write_text(json.dumps(seen))
        if os.environ.get("MIOPEN_ENABLE_LOGGING_CMD") == "1" and name != "silent":
            write(f"{LOGGED} -n {config['batch']} -c 3 -H 8 -W 8 -k 4 -m conv -g 1 -F 1 -t 1")
        if name == "torn":
            write(f"{LOGGED} -n 1 -c")
        if name.startswith("crash"):
            write("Memory access fault by GPU node-1")
            os._exit(134)
        if name == "hang":
            time.sleep(600)
        report(end=name, calls=[], exotic=[])
