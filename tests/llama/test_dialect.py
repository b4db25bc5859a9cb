import pytest

from gpubench_ops.errors import InputError
from gpubench_ops.llama.dialect import bench_arguments, completion_arguments
from gpubench_ops.llama.options import UnsupportedFlag

BENCH = """\
  -r, --repetitions <n>
  -o, --output <csv|json|jsonl|md>  (default: md)
  -m, --model <filename>
  -p, --n-prompt <n>
  -n, --n-gen <n>
  -b, --batch-size <n>
  -ub, --ubatch-size <n>
  -ngl, --n-gpu-layers <n>
"""
OLD_BENCH = BENCH + "  -fa, --flash-attn <0|1>\n  -mmp, --mmap <0|1>\n  -nopo, --no-op-offload <0|1>\n"
NEW_BENCH = BENCH + (
    "  -fa, --flash-attn <on|off|auto>\n  -lm, --load-mode <auto|none>\n  -dev, --device <dev0/...>\n"
    "  -d, --n-depth <n>\n"
)
COMPLETION = """\
-m,    --model FNAME       model path
-c,    --ctx-size N        size of the context
-p,    --prompt PROMPT     prompt
-n,    --predict, --n-predict N    tokens
-ngl,  --gpu-layers, --n-gpu-layers N   layers
-v,    --verbose, --log-verbose    everything
"""
OLD_COMPLETION = COMPLETION + "-fa,   --flash-attn      on or off\n--no-mmap      do not map\n"
NEW_COMPLETION = COMPLETION + (
    "-fa,   --flash-attn [on|off|auto]   use\n-lm,   --load-mode MODE    replaces\n"
    "                                        --no-mmap\n-fit,  --fit [on|off]   adjust\n"
)


def bench(help_text, **changes):
    usual = {"model": "m.gguf", "tests": ["pp512"], "repetitions": 3, "params": {}, "gpu": True}
    return " ".join(bench_arguments(help_text, **usual | changes))


def completion(help_text):
    return " ".join(completion_arguments(help_text, model="m.gguf", gpu=True, context=512))


def test_flags_follow_the_help():
    assert "--flash-attn 1 --mmap 0" in bench(OLD_BENCH, params={"flash_attn": True})
    assert "--flash-attn on --load-mode none" in bench(NEW_BENCH, params={"flash_attn": 1})
    assert "--flash-attn --ctx-size 512 --no-mmap" in completion(OLD_COMPLETION)
    assert "--flash-attn on --ctx-size 512 --load-mode none" in completion(NEW_COMPLETION)
    assert "--fit off" in completion(NEW_COMPLETION)
    assert "--no-mmap" not in completion(NEW_COMPLETION)


def test_the_batch_is_raised_to_hold_the_ubatch():
    assert "--batch-size 4096" in bench(NEW_BENCH, params={"n_ubatch": 4096})
    assert "--batch-size" not in bench(NEW_BENCH, params={"n_ubatch": 1024})


def test_a_cpu_run_keeps_off_the_gpu():
    assert "--n-gpu-layers 0 --no-op-offload 1" in bench(OLD_BENCH, gpu=False)
    assert "--n-gpu-layers 0 --device none" in bench(NEW_BENCH, gpu=False)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"device": "Vulkan1"}, "--device"),
        ({"tests": ["pp512 @ d4096"]}, "--n-depth"),
        ({"params": {"flash_attn": -1}}, "does not take -1"),
        ({"params": {"colour": 1}}, "colour"),
        ({"model": "a,b.gguf"}, "comma"),
    ],
)
def test_what_a_build_cannot_do_is_refused(changes, words):
    with pytest.raises(UnsupportedFlag, match=words):
        bench(OLD_BENCH, **changes)


@pytest.mark.parametrize("tests", [[], ["pp512", "tg128 @ d4096"]])
def test_one_process_has_one_depth(tests):
    with pytest.raises(InputError, match="one depth"):
        bench(NEW_BENCH, tests=tests)
