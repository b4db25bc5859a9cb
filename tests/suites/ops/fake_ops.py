"""Stands in for test-backend-ops and test-export-graph-ops, for injecting faults. Its numbers are made up."""

import json
import os
import re
import shlex
import sys

OPS = ("ADD", "MUL_MAT", "GATED_DELTA_NET")
RUNS = {"ADD": 1, "MUL_MAT": 4, "GATED_DELTA_NET": 2}  # in each graph
TOKENS = {"pp": 512, "tg": 1}
DEFAULTS = {
    "us": {},  # by a regular expression for "OP TOKENS"; the others take 10 a token
    "says": {},  # what a failed check prints, by the same; a built-in case is "OP own"
    "crashes": "^$",
    "unsupported": "^$",
    "ops": OPS,  # in the model's graphs
    "first_op": 0,  # the number of ADD, which moves as ggml gains operations
    "device": "CPU",
    "calls": os.devnull,
}
FLAGS = "--model --ctx-size --batch-size --ubatch-size --cache-type-k --cache-type-v --output --log-file"


def install(folder, **settings):
    assert settings.keys() <= DEFAULTS.keys()
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("test-backend-ops", "test-export-graph-ops"):
        command = shlex.join([sys.executable, "-SI", __file__, name, json.dumps(settings)])
        (folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / name).chmod(0o755)
    return folder


def export(settings, option):
    with open(option("--output"), "w") as out, open(option("--log-file"), "w") as log:  # noqa: PTH123
        for graph, tokens in TOKENS.items():
            print("graph_reserve: reserving a graph", file=log)
            size = f"({tokens:4}K) [  CPU         ]"
            for op in settings["ops"]:
                shape, strides = f"0 256 {tokens} 1 1", f"4 1024 {1024 * tokens} {1024 * tokens}"
                print(
                    f"{OPS.index(op) + settings['first_op']} {shape} 0 1 {shape} {strides} node_1", file=out
                )
                for _ in range(RUNS[op]):
                    print(f"node #  1 ({op:>10.10}):  node_1 {size} use=1,c=1:  x {size}", file=log)
            print(f"{graph}: 3 unique ops", file=log)


def cases(settings, option):
    """Yields each one's operation, parameters and key."""
    if path := option("--test-file"):
        with open(path) as file:  # noqa: PTH123
            for words in map(str.split, file):
                op, shape = OPS[(int(words[0]) - settings["first_op"]) % 3], f"[256,{words[3]},1,1]"
                yield op, f"name=n,type=f32,ne={shape},op_params=[],sources=f32{shape}", f"{op} {words[3]}"
        return
    for op in (op for op in OPS if op in option("-o").split(",")):
        for params in ("type=f32,ne=[1,2]", "type=f16,ne=[1,2]"):
            if re.search(option("-p") or "", params):
                yield op, params, f"{op} own"


def run(settings, mode, option):
    rows, code = [], 0
    for op, params, key in cases(settings, option) if option("-b") == settings["device"] else ():
        if mode != "support" and re.search(settings["crashes"], key):
            sys.exit(139)  # its rows were still in its buffer
        usual = 10 * int(re.sub(r"\D", "", key) or 1)
        time = next((us for pattern, us in settings["us"].items() if re.search(pattern, key)), usual)
        said = next((s for pattern, s in settings["says"].items() if re.search(pattern, key)), "") * (
            mode == "test"
        )
        values = [op, params, int(not re.search(settings["unsupported"], key)), int(not said), time]
        columns, code = "op_name, op_params, supported, passed, time_us", code or bool(said)
        rows.append(f"{said} INSERT INTO test_backend_ops ({columns}) VALUES {tuple(map(str, values))};")
    print("\n".join(rows))
    sys.exit(int(code))


def main(program, baked, *words):
    settings = DEFAULTS | json.loads(baked)

    def option(flag):
        return words[words.index(flag) + 1] if flag in words else None

    if "--help" in words:
        print(
            "\n".join([*(f"  {flag} X" for flag in FLAGS.split()), "  --flash-attn [on|off]", "  --verbose"])
        )
    elif "--list-ops" in words:
        print("GGML operations:", *OPS, sep="\n  ")
    elif "--version" not in words:
        with open(settings["calls"], "a") as file:  # noqa: PTH123
            print(json.dumps([program, *words]), file=file)
        export(settings, option) if "export" in program else run(settings, words[0], option)


if __name__ == "__main__":
    main(*sys.argv[1:])
