"""Measures llama-server's peak memory on an NVIDIA GPU, for the cases that `uncalibrated_memory.py` wrote.

Each server fills its context, up to --fill tokens. It needs only nvidia-ml-py, so it runs on a bare GPU machine.
"""

import argparse
import base64
import json
import os
import re
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

import pynvml

_IMAGE = b"P6 2048 2048 255\n" + bytes(3 * 2048**2)  # as many tokens as Qwen's projector takes


def _ask(url: str, body: dict[str, Any]) -> None:
    request = Request(
        url, json.dumps(body | {"temperature": 0}).encode(), {"Content-Type": "application/json"}
    )
    urlopen(request, timeout=60).read()


def _use(url: str, flags: dict[str, str], fill: int) -> None:
    tokens = min(int(flags["c"]) // int(flags.get("np", 1)) - 64, fill)
    _ask(f"{url}/completion", {"prompt": [300] * tokens, "n_predict": 8, "ignore_eos": True})
    if "mmproj" in flags:
        image = {"url": f"data:image/x-portable-pixmap;base64,{base64.b64encode(_IMAGE).decode()}"}
        message = {"role": "user", "content": [{"type": "image_url", "image_url": image}]}
        _ask(f"{url}/v1/chat/completions", {"messages": [message], "max_tokens": 2})


def measure(server: Path, folder: Path, case: dict[str, Any], backend: str, fill: int) -> dict[str, Any]:
    flags, peak_mib, log, failure = case["flags"], 0.0, "", "it did not start"
    command = [str(server), "-m", f"{case['model']}.gguf", "--host", "127.0.0.1", "--port", "0"]
    gpus = flags.get("ts", "").count("/") + 1
    command += ["-dev", ",".join(f"{backend}{gpu}" for gpu in range(gpus))]
    command += ["-fit", "off", "-lv", "4", "-b", "4096", "-t", "2"]
    fill = min(fill, 1100) if flags.keys() & {"ngl", "nkvo"} else fill  # the CPU may attend
    for name, value in ({"fa": "on", "ngl": "99"} | flags).items():
        command += [f"{'--' if len(name) > 5 else '-'}{name}", *[value.replace("/", ",")] * (value != "true")]
    # CUDA's backend can show one GPU as several.
    variables = os.environ | {"GGML_CUDA_DEVICES": str(gpus)}
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    process = subprocess.Popen(command, cwd=folder, env=variables, stderr=subprocess.PIPE, errors="replace")

    def watch() -> None:
        nonlocal peak_mib
        while process.poll() is None:
            users = pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
            users += pynvml.nvmlDeviceGetGraphicsRunningProcesses(gpu)
            peak_mib = max([peak_mib, *(u.usedGpuMemory / 2**20 for u in users if u.pid == process.pid)])
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    try:
        for line in process.stderr or ():
            log += line
            if url := re.search(r"listening on (http://127\.0\.0\.1:\d+)", line):
                with ThreadPoolExecutor(1) as pool:
                    used = pool.submit(_use, url[1], flags, fill)
                    used.add_done_callback(lambda _: threading.Timer(0.1, process.kill).start())
                    log += process.stderr.read() if process.stderr else ""
                failure = str(used.exception() or "")
                break
    finally:
        process.kill()
        process.wait()
    buffers = "\n".join(line for line in log.splitlines() if "buffer size" in line)
    return case | {
        "peak_mib": peak_mib,
        "buffers": buffers,
        "failure": failure and f"{failure}\n{log[-1500:]}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", type=Path)
    parser.add_argument("cases", type=Path, help="a JSON file, beside the models")
    parser.add_argument("--backend", default="CUDA", choices=("CUDA", "Vulkan"))
    parser.add_argument("--fill", type=int, default=32768)
    parser.add_argument("--at-once", type=int, default=6)
    given = parser.parse_args()
    pynvml.nvmlInit()

    def run(case: dict[str, Any]) -> None:
        print(
            json.dumps(measure(given.server, given.cases.parent, case, given.backend, given.fill)) + "\n",
            end="",
            flush=True,
        )

    with ThreadPoolExecutor(given.at_once) as pool:
        list(pool.map(run, json.loads(given.cases.read_text())))


if __name__ == "__main__":
    main()
