"""A stand-in for llama.cpp's programs, for injecting faults. Its numbers are made up.

`install(folder, pp=900)` writes the programs. A setting is also read from the environment, which comes first,
as FAKE_LLAMA_PP and so on.
"""

import json
import os
import random
import re
import shlex
import sys
import time

DEFAULTS = {
    "build": "abc1234",
    "pp": "1000",  # tokens/s
    "tg": "50",
    "served_pp": "",  # what the server says, where that is another speed
    "served_tg": "",
    "load_s": "1.5",
    "kernel_us": "250",  # a GATED_DELTA_NET call, of which a graph has four
    "matmul_us": "3000",  # the rest of a graph
    "noise": "0",  # relative spread between processes
    "sway": "0",  # llama-bench is so much faster and slower by turns, going by the `calls` file
    "sleep_s": "0",
    "devices": "Vulkan0=Fake GPU",  # separated by ";"; empty for a CPU build
    "gdn": "enabled",  # or "disabled", or "silent"
    "mmap_flag": "--load-mode",  # or "--no-mmap", as before 2026
    "fault": "",  # a key of CRASHES, or no_gpu, hang, prompt, cut_log, merged, cut_row, header_only, long_log
    "fault_when": "",  # a regular expression for "pp512 ub512 MODEL", or for "completion MODEL"
    "fault_calls": "",  # such as "2,3": only in these calls, counted from 1 in the `calls` file
    "slow_when": "",  # a regular expression for its arguments, under which it has half the speed
    "reports": "{}",  # JSON: fields of a row that differ from what was asked, as behind a wrapper
    "wrong": "",  # all or decode: other logits there; nan; or beside: the server's garbage among other requests
    "rounding": "0",  # harmless noise on the logits, as of another kernel
    "cache": "kept",  # or "lost": the server processes a second turn from its start
    "chat": "",  # what is wrong with the server's chat: see fake_server.py
    "leak_kib": "0",  # of the server's memory, with each request
    "calls": "",  # a file that gets a JSON line for each measuring call
}
CRASHES = {
    "device_lost": ("terminate called after throwing 'vk::DeviceLostError': ErrorDeviceLost", 134),
    "out_of_memory": ("ggml_vulkan: Device memory allocation of size 16384000000 failed.", 1),
    "no_context": ("main: error: failed to create context with model", 1),
    "no_model": ("main: error: failed to load model", 1),
    "crash": ("Segmentation fault", 139),
    "rejects": ("error: invalid argument: --no-mmap", 1),
}
SHARED_FLAGS = (
    "--model --n-gpu-layers --device --batch-size --ubatch-size --cache-type-k --cache-type-v --threads"
)
FLAGS = {
    "llama-bench": f"{SHARED_FLAGS} --repetitions --n-prompt --n-gen --n-depth --progress --delay",
    "llama-completion": f"{SHARED_FLAGS} --ctx-size --prompt --n-predict",
    "llama-perplexity": f"{SHARED_FLAGS} --ctx-size --file --chunks --kl-divergence-base",
    "llama-server": f"{SHARED_FLAGS} --ctx-size --host --port --alias --api-key",
}
SWITCHES = ("--verbose", "--list-devices", "--version", "--help")


def install(folder, **settings):
    assert settings.keys() <= DEFAULTS.keys()
    folder.mkdir(parents=True, exist_ok=True)
    baked = json.dumps({name: str(value) for name, value in settings.items()})
    for name in FLAGS:
        command = shlex.join([sys.executable, "-SI", __file__, name, baked])
        (folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / name).chmod(0o755)
    return folder


def variables(**settings):
    """The settings as environment variables."""
    assert settings.keys() <= DEFAULTS.keys()
    return {f"FAKE_LLAMA_{name.upper()}": str(value) for name, value in settings.items()}


def calls(path):
    """The arguments of each measuring call."""
    return [json.loads(line) for line in path.read_text().splitlines()]


def log(text):
    print(text, file=sys.stderr, flush=True)


class Fake:
    def __init__(self, program, baked, words):
        self.program, self.words = program, words
        self.settings = {
            name: os.environ.get(f"FAKE_LLAMA_{name.upper()}", default)
            for name, default in (DEFAULTS | baked).items()
        }
        self.devices = dict(pair.split("=", 1) for pair in self.settings["devices"].split(";") if pair)
        self.scale = random.lognormvariate(0, float(self.settings["noise"]))
        self.call = 0

    def option(self, flag, default=None):
        return self.words[self.words.index(flag) + 1] if flag in self.words else default

    def usage(self):
        old_mmap = "--mmap <0|1>" if self.program == "llama-bench" else "--no-mmap"
        mmap = "--load-mode <auto|none|mmap>" if self.settings["mmap_flag"] == "--load-mode" else old_mmap
        choices = ["--flash-attn <on|off|auto>", "--output <csv|json|jsonl|md>", mmap]
        choices += ["--parallel N", "--kv-unified", "--spec-type TYPE"] * (self.program == "llama-server")
        return [*FLAGS[self.program].split(), *SWITCHES, *choices]

    def fault(self, situation):
        only = self.settings["fault_calls"]
        due = not only or str(self.call) in only.split(",")
        matching = re.search(self.settings["fault_when"], f"{situation} {self.option('--model', '')}")
        return self.settings["fault"] if due and matching else ""

    def main(self):
        listed = [line.split()[0] for line in self.usage()]
        if stray := [word for word in self.words if word.startswith("--") and word not in listed]:
            sys.exit(f"error: invalid argument: {stray[0]}")
        if "--help" in self.words:
            print("\n".join(f"  {line}" for line in self.usage()))
        elif "--version" in self.words:
            log(f"version: 1 ({self.settings['build']})")
        elif "--list-devices" in self.words:
            print("Available devices:")
            for device, name in {} if self.fault("list") == "no_gpu" else self.devices.items():
                print(f"  {device}: {name} (8192 MiB, 8000 MiB free)")
        else:
            self.count_call()
            jobs = {"llama-bench": self.bench, "llama-completion": self.complete, "llama-server": self.serve}
            jobs.get(self.program, self.record_logits)()

    def count_call(self):
        if self.settings["calls"]:
            with open(self.settings["calls"], "a+") as file:  # noqa: PTH123 (pathlib is slow to import)
                print(json.dumps([self.program, *self.words]), file=file)
                file.seek(0)
                self.call = len(file.readlines())

    def load(self, fault):
        """Announces the devices, and the one in use."""
        backend = re.match(r"\D*", next(iter(self.devices), ""))[0]
        if fault == "no_gpu":
            rocm = "ggml_cuda_init: failed to initialize ROCm: no ROCm-capable device is detected"
            log(rocm if backend == "ROCm" else "ggml_vulkan: No devices found.")
            self.devices = {}
        for device, name in self.devices.items():
            if device.startswith("Vulkan"):
                cores = "none" if "Intel" in name else "KHR_coopmat"
                log(f"ggml_vulkan: {device[6:]} = {name} | uma: 0 | fp16: 1 | matrix cores: {cores}")
        if fault == "no_model":
            self.stop(fault)
        used = re.split("[,/]", self.option("--device", ",".join(self.devices)))
        if "--verbose" in self.words or self.program == "llama-server":
            self.describe_model([device for device in used if device in self.devices])
        time.sleep(float(self.settings["sleep_s"]))

    def describe_model(self, devices):
        layers = min(int(self.option("--n-gpu-layers", 5)), 5)
        for device in devices:
            log(f"llama_model_load: using device {device} ({self.devices[device]}) - 8000 MiB free")
        if devices:
            log(f"load_tensors: offloaded {layers}/5 layers to GPU")
        for holder in devices if devices and layers else ["CPU"]:
            log(f"load_tensors: {holder} model buffer size = 6.00 MiB")
        outcome = {"enabled": "enabled", "disabled": "not supported, set to disabled"}.get(
            self.settings["gdn"]
        )
        for path in ("autoregressive", "chunked") if outcome else ():
            log(f"sched_reserve: fused Gated Delta Net ({path}) {outcome}")

    def stop(self, fault):
        if fault in CRASHES:
            log(CRASHES[fault][0])
            sys.exit(CRASHES[fault][1])
        while fault == "prompt":
            print("> " * 2**15)
        while fault == "hang":
            time.sleep(60)

    def complete(self):
        fault = self.fault("completion")
        self.load(fault)
        self.stop(fault)
        log(f"build_info: b1-{self.settings['build']}")
        print("Hello!")
        if fault != "cut_log":
            log(f"common_perf_print: load time = {1000 * float(self.settings['load_s']) * self.scale:.2f} ms")

    def record_logits(self):
        import math
        import struct

        path = "decode" if self.option("--ubatch-size") == "1" else "batch"
        fault = self.fault(f"perplexity {path}")
        self.load(fault)
        self.stop(fault)
        log(f"build_info: b1-{self.settings['build']}")
        context, words = int(self.option("--ctx-size")), 16
        tokens = [at % words for at in range(context)]
        rows = []
        for at in range(context // 2, context - 1):
            likeliest = (tokens[at + 1] + (self.settings["wrong"] in ("all", path))) % words
            logits = [
                6 * (w == likeliest) + random.gauss(0, float(self.settings["rounding"])) for w in range(words)
            ]
            scale, total = (max(logits) - min(logits)) / 65535, math.log(sum(map(math.exp, logits)))
            codes = [round((logit - min(logits)) / scale) for logit in logits]
            offset = math.nan if self.settings["wrong"] == "nan" else min(logits) - total
            rows.append(struct.pack(f"<2f{words}H", scale, offset, *codes))
        with open(self.option("--kl-divergence-base"), "wb") as file:  # noqa: PTH123
            file.write(struct.pack(f"<8s3i{context}i", b"_logits_", context, words, 1, *tokens))
            file.write(b"".join(rows[: 3 if fault == "cut_log" else None]))

    def serve(self):
        sys.path.append(os.path.dirname(__file__))  # noqa: PTH120
        import fake_server

        self.load(self.fault("server"))
        self.stop(self.fault("server"))
        log(f"build_info: b1-{self.settings['build']}")
        fake_server.serve(self)

    def bench(self):
        sizes = [(int(size), 0) for size in self.option("--n-prompt").split(",") if size != "0"]
        sizes += [(0, int(size)) for size in self.option("--n-gen").split(",") if size != "0"]
        ubatches = [int(size) for size in self.option("--ubatch-size", "512").split(",")]
        tests = [(ubatch, *size) for ubatch in ubatches for size in sizes]
        for number, (ubatch, prompt, generated) in enumerate(tests, 1):
            test = f"pp{prompt}" if prompt else f"tg{generated}"
            fault = self.fault(f"{test} ub{ubatch}")
            self.progress(f"{number}/{len(tests)}: starting")
            if number == 1:
                self.load(fault)
            self.stop(fault)
            self.repeat(f"{number}/{len(tests)}", "prompt" if prompt else "generation", generated or 1, fault)
            row = json.dumps(self.row(prompt, generated, ubatch))
            shapes = {
                "merged": f"ggml_vulkan: Found 1 Vulkan devices: {row}",
                "cut_row": row[: len(row) // 2],
                "header_only": "| model | size | test | t/s |\n| --- | --- | --- | --- |",
            }
            print(shapes.get(fault, row), flush=True)

    def progress(self, text):
        if "--progress" in self.words:
            log(f"llama-bench: benchmark {text}")

    def repeat(self, position, kind, graphs, fault):
        self.progress(f"{position}: warmup {kind} run")
        self.graph(slowed=7)  # as by compiling shaders
        repetitions = int(self.option("--repetitions"))
        for repetition in range(1, repetitions + 1):
            self.progress(f"{position}: {kind} run {repetition}/{repetitions}")
            for _ in range(graphs):
                self.graph()
            if fault == "long_log":
                log("chatter\n" * 2**19)

    def graph(self, slowed=1):
        if os.environ.get("GGML_VK_PERF_LOGGER"):
            mean, rest = (float(self.settings[name]) * slowed for name in ("kernel_us", "matmul_us"))
            log(
                f"----------------\nVulkan Timings:\nGATED_DELTA_NET: 4 x {mean} us = {4 * mean} us\n"
                f"MUL_MAT f16 m=8 n=8 k=8: 1 x {rest} us = {rest} us\nTotal time: {4 * mean + rest} us."
            )

    def row(self, prompt, generated, ubatch):
        speed = float(self.settings["pp" if prompt else "tg"]) * self.scale
        speed *= 1 + float(self.settings["sway"]) * (-1) ** self.call
        if self.settings["slow_when"] and re.search(self.settings["slow_when"], " ".join(self.words)):
            speed /= 2
        return {
            "build_commit": self.settings["build"],
            "build_number": 1,
            "gpu_info": ", ".join(self.devices.values()),
            "backends": ",".join(dict.fromkeys(device.rstrip("0123456789") for device in self.devices))
            or "CPU",
            "model_filename": self.option("--model"),
            "n_ubatch": ubatch,
            "n_prompt": prompt,
            "n_gen": generated,
            "n_depth": int(self.option("--n-depth", 0)),
            "avg_ts": speed,
            "stddev_ts": 0,
            "samples_ts": [speed] * int(self.option("--repetitions")),
            "type_k": self.option("--cache-type-k", "f16"),
            "flash_attn": {"on": 1, "off": 0, "auto": -1}[self.option("--flash-attn", "auto")],
            **json.loads(self.settings["reports"]),
        }


if __name__ == "__main__":
    Fake(sys.argv[1], json.loads(sys.argv[2]), sys.argv[3:]).main()
