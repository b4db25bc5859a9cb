import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.llama.dialect import own_settings
from gpubench_ops.llama.options import Options, UnsupportedFlag
from gpubench_ops.llama.settings import SETTINGS, contradiction, naming_settings, parse_setting

BENCH = """\
  -nkvo, --no-kv-offload <0|1>                (default: 0)
  -fa, --flash-attn <0|1>                     (default: 0)
  -ts, --tensor-split <ts0/ts1/..>            (default: 0)
  -ot --override-tensors <tensor name pattern>=<buffer type>;...
  -sm, --split-mode <none|layer|graph>(default: layer)
  -zz, --next-month <on|auto|off>             (default: auto)
  --repack <0|1>                              (default: 1)
  --delay <0...N> (seconds)                   delay between each test
"""
COMPLETION = """\
-kvo,  --kv-offload, -nkvo, --no-kv-offload
                                        --not-an-option in a description
-fa,   --flash-attn [on|off|auto]       set it
-ts,   --tensor-split N0,N1,N2,...      shares
-ot,   --override-tensor <tensor name pattern>=<buffer type>,...
-sm,   --split-mode {none,layer,row}
--next-month MODE                       what it does
--repack, -nr, --no-repack              whether
--swa-full                              use full-size SWA cache (default: false)
"""
OF_2024 = "  -fa,   --flash-attn             enable it\n         --no-mmap                do not map\n"


@pytest.mark.parametrize(
    ("flag", "text", "setting"),
    [
        ("ncmoe", "10", ("n_cpu_moe", 10)),
        ("--n-cpu-moe", " 10 ", ("n_cpu_moe", 10)),
        ("n_cpu_moe", "10", ("n_cpu_moe", 10)),
        ("cmoe", "true", ("n_cpu_moe", 999)),
        ("-ctk", "Q8_0", ("type_k", "q8_0")),
        ("fa", "Off", ("flash_attn", 0)),
        ("fa", "auto", ("flash_attn", -1)),
        ("kv-offload", "false", ("no_kv_offload", 1)),
        ("no-mmap", "false", ("load_mode", "mmap")),
        ("ts", "3,1,0", ("tensor_split", "3.00/1.00")),
        ("ot", r"blk\.1.=CPU, exps=CPU", ("tensor_buft_overrides", r"blk\.1.=CPU;exps=CPU")),
        ("C", "0xF", ("cpu_mask", "0xf")),
        ("c", "512", ("context", 512)),
        ("swa-full", "true", ("swa_full", 1)),
        ("rope-scale", "1.50", ("rope_scale", "1.50")),
    ],
)
def test_every_spelling_gives_one_setting(flag, text, setting):
    assert parse_setting(flag, text) == setting


@pytest.mark.parametrize(
    ("flag", "text", "words"),
    [
        ("ncmoe", "10,20", "as a list"),
        ("ctk", "q8_0,q4_0", "as a list"),
        ("fa", "maybe", "true or false"),
        ("ts", "a/b", "shares"),
        ("p", "512", "choose the tests"),
        ("hf-token", "x", "secret"),
        ("ncmoe 10", "true", "NAME: VALUE"),
    ],
)
def test_a_bad_flag_is_refused(flag, text, words):
    with pytest.raises(ValueError, match=words):
        parse_setting(flag, text)


@given(st.sampled_from([*SETTINGS, "novel"]), st.text("0123456789./,;=onfa-", max_size=8))
def test_a_setting_reads_back_as_itself(flag, text):
    try:
        name, value = parse_setting(flag, text)
    except ValueError:
        return
    assert parse_setting(name, str(value)) == (name, value)


def test_defaults_name_no_series():
    defaults = {"type_k": "f16", "flash_attn": 1, "n_gpu_layers": 99, "n_cpu_moe": 0, "load_mode": "none"}
    assert naming_settings(defaults | {"n_ubatch": 4096}) == {"n_batch": 4096, "n_ubatch": 4096}


@pytest.mark.parametrize(
    ("name", "value", "in_bench", "in_completion"),
    [
        ("no_kv_offload", 1, "--no-kv-offload 1", "--no-kv-offload"),
        ("flash_attn", 0, "--flash-attn 0", "--flash-attn off"),
        ("tensor_split", "3.00/1.00", "--tensor-split 3.00/1.00", "--tensor-split 3.00,1.00"),
        (
            "tensor_buft_overrides",
            "a=CPU;b=CPU",
            "--override-tensors a=CPU;b=CPU",
            "--override-tensor a=CPU,b=CPU",
        ),
        ("split_mode", "none", "--split-mode none", "--split-mode none"),
        ("repack", 0, "--repack 0", "--no-repack"),
        ("no_repack", 1, "--repack 0", "--no-repack"),
        ("next_month", "auto", "--next-month auto", "--next-month auto"),
    ],
)
def test_each_program_gets_its_own_spelling(name, value, in_bench, in_completion):
    spelled = [" ".join(Options(text).spell(name, value)) for text in (BENCH, COMPLETION)]
    assert spelled == [in_bench, in_completion]


def test_a_switch_of_2024_that_is_off_is_left_out():
    options = Options(OF_2024)
    assert [options.spell("flash_attn", value) for value in (0, 1)] == [[], ["--flash-attn"]]
    assert options.spell("use_mmap", 0) == ["--no-mmap"]


def test_a_switch_takes_no_other_value():
    with pytest.raises(UnsupportedFlag, match="takes no value"):
        Options(COMPLETION).spell("swa_full", "big")


def test_a_flag_goes_to_the_programs_that_know_it_and_one_that_none_knows_is_refused():
    flags = {"zz": "auto", "swa_full": 1, "delay": 2}
    assert own_settings(BENCH, [COMPLETION], flags) == {"zz": "auto", "delay": 2}
    assert own_settings(COMPLETION, [BENCH], flags) == {"next_month": "auto", "swa_full": 1}
    with pytest.raises(UnsupportedFlag, match="not-an-option"):
        own_settings(BENCH, [COMPLETION], {"not_an_option": 1})


@pytest.mark.parametrize(
    ("asked", "reported", "wrong"),
    [
        ({"flash_attn": 1}, {"flash_attn": 0}, "flash_attn=0, not 1"),
        ({}, {"type_k": "q8_0"}, "type_k=q8_0, not f16"),
        ({"n_gpu_layers": 999}, {"n_gpu_layers": 20}, "n_gpu_layers=20"),
        ({"n_gpu_layers": 999}, {"n_gpu_layers": -1, "n_threads": 8, "reuse": 1}, None),
        ({"tensor_split": "3.00/1.00"}, {"tensor_split": "3,00/1,00"}, None),
    ],
)
def test_labels_are_held_to_what_is_reported(asked, reported, wrong):
    found = contradiction(asked, reported)
    assert wrong in found if wrong else found is None
