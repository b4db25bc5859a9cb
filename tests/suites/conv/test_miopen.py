import re
import shlex

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from gpubench_ops.errors import InputError
from gpubench_ops.suites.conv.geometry import Call, UnusableError
from gpubench_ops.suites.conv.logs import MAX_LINE_CHARS, read_lines, read_logs
from gpubench_ops.suites.conv.miopen import PRECISIONS, export_commands
from gpubench_ops.suites.conv.records import ConvShape

PREFIX = "MIOpen(HIP): Command [LogCmdConvolution] ./bin/"
FLAGS = "-n 8 -c 64 -H 56 -W 40 -k 128 -y 3 -x 5 -p 1 -q 2 -u 2 -v 1 -l 1 -j 3 -m conv -g 32 -F 1 -t 1"
COMMAND = f"MIOpenDriver conv {FLAGS}"
SHAPE = ConvShape(32, 8, 128, 64, (3, 5), (56, 40), (28, 32), (2, 1), (1, 3), (1, 2))


def read(*lines):
    return read_lines(lines, "model", "log")


def only(flags, prefix=""):
    (use,) = read(f"{prefix}MIOpenDriver conv {flags}").uses
    return use


@pytest.mark.parametrize(
    "text",
    [
        PREFIX + COMMAND,
        f"{PREFIX}{COMMAND} -M 1 -S 85",
        f"[rank3] 12:00:01 MIOpen: Command [LogCmdFindConvolution] MIOpenDriver.exe conv {FLAGS}\r",
        f"\x1b[32m{COMMAND}\x1b[0m",
        f'"C:\\Program Files\\MIOpenDriver.exe" conv {FLAGS}',
        f"$ HIP_VISIBLE_DEVICES=1 {COMMAND} 2>&1 | tee out.txt",
        f"{COMMAND}  # slow",
        f"conv {FLAGS}",
        f"\x1b[32mconv\x1b[0m {FLAGS}",
        f'  "convfp16 {FLAGS}"',
        f"conv {FLAGS}".replace(" -k", " \\\n  -k"),
        f"run `{COMMAND}` to see it",
        f'{{"log":"{PREFIX}{COMMAND}\\n","stream":"stderr"}}',
        COMMAND.replace(" -k", " \\\n  -k"),
        f"{COMMAND} --in_layout NHWC -w 1 -s 1 -r 0 --in_d 1 --conv_stride_d 0",
        f"{PREFIX}{COMMAND}MIOpen(HIP): Info [Handle] stream: 0x1",
    ],
)
def test_a_command_is_found_however_it_is_wrapped(text):
    reading = read(*text.split("\n"))
    assert [use.shape for use in reading.uses] == [SHAPE]
    assert not reading.left_out


def test_a_list_without_the_programs_name(shared_data):
    assert len(read_logs([shared_data / "field/bare-convs.txt"]).shapes) == 3


def test_other_lines_that_start_like_a_bare_command():
    reading = read(
        "conv1 -> relu", "convert -resize 50% a.png", "conv - the operator", "bnorm -n 1", f"# conv {FLAGS}"
    )
    assert (reading.commands, reading.other_operators, reading.left_out) == (
        0,
        1,
        ["log:5: it is commented out"],
    )


def test_defaults_are_the_drivers():
    assert only("-F 1").shape == (1, 100, 32, 3, (3, 3), (32, 32), (30, 30), (1, 1), (1, 1), (0, 0))
    assert only("-F 1 --spatial_dim 3").shape.input == (32, 32, 32)


def test_short_depth_flags_with_or_without_shell_quoting():
    shape = only(r"-F 1 -_ 3 -! 20 -@ 5 '-#' 2 -^ 3 -\$ 1").shape
    assert [axes[0] for axes in shape[4:]] == [5, 20, 5, 2, 3, 1]
    assert only("-F 1 -_ 3 -! 20 -@ 5 -# 2 -^ 3 -$ 1").shape == shape


@pytest.mark.parametrize(
    ("flag", "directions"),
    [
        ("", {"fwd", "bwd_data", "bwd_weights"}),
        ("-F 2", {"bwd_data"}),
        ("-F 4", {"bwd_weights"}),
        ("--forw 5", {"fwd", "bwd_weights"}),
    ],
)
def test_directions(flag, directions):
    assert {use.direction for use in read(f"MIOpenDriver convfp16 {flag}").uses} == directions


def test_a_transposed_convolution_becomes_the_backward_pass_of_its_mirror():
    use = only("-n 1 -c 16 -k 6 -g 2 -H 9 -W 9 -u 2 -v 2 -p 1 -q 1 -Y 1 -m trans -F 1")
    assert use.shape == (2, 1, 16, 6, (3, 3), (18, 17), (9, 9), (2, 2), (1, 1), (1, 1))
    assert use.direction == "bwd_data"


def test_the_logger_gives_a_transposed_convolutions_channels_per_group():
    flags = "-n 1 -c 16 -k 4 -g 2 -m trans -F 1"
    assert only(flags).shape.in_channels == 4
    assert only(flags, PREFIX).shape.in_channels == 8


@pytest.mark.parametrize(
    ("flags", "padding"),
    [("-z same -y 7 -x 7 -u 2", (2, 3)), ("-z valid -p 4", (0, 0)), ("-z same -l 2 -p 4", (4, 0))],
)
def test_pad_modes(flags, padding):
    assert only(f"-F 1 {flags}").shape.padding == padding


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("conv -n eight", "not a whole number"),
        ("conv -n", "-n has no value"),
        ("conv -n -c 3", "-n has no value"),
        ("conv --in_hh 7", "unknown flag '--in_hh'"),
        ("conv -u 0 -z same", "stride is (0, 1)"),
        ("conv -c 6 -k 8 -g 4", "4 groups do not divide"),
        ("conv -H 2", "the output would be 0x30"),
        ("conv -n 2147483648", "32 bits"),
        ("conv -_ 4", "must be 2 or 3"),
        ("conv -F 9", "--forw is 9"),
        ("conv -m fft", "--mode is 'fft'"),
        ("conv -m trans -Y 1", "output padding"),
        ("convfp64 -n 1", "unknown precision"),
        ("CBAInfer -F 4", "fused"),
        ("-n 1", "operator"),
    ],
)
def test_an_unusable_command_is_reported_with_its_line(command, cause):
    reading = read("hello", f"MIOpenDriver {command}", COMMAND, "MIOpenDriver bnorm -n 1 -D 4")
    (problem,) = reading.left_out
    assert problem.startswith("log:2: ") and cause in problem
    assert (reading.commands, reading.other_operators, len(reading.uses)) == (1, 1, 1)


def test_a_torn_log_line_never_gives_another_shape():
    line = PREFIX + COMMAND
    for end in range(line.index("]") + 1, len(line)):
        reading = read(line[:end])
        assert [use.shape for use in reading.uses] == [SHAPE] or (reading.left_out and not reading.uses), end


@given(
    st.lists(st.sampled_from([*FLAGS.split(), "-_", "-z", "same", "trans", "0", "-1", "\u0663", "=", "'"]))
)
def test_every_command_is_either_read_or_reported(words):
    reading = read("MIOpenDriver conv " + " ".join(words))
    assert reading.commands + len(reading.left_out) == 1


@given(st.data(), st.sampled_from([1, 2, 3]), st.sampled_from(list(PRECISIONS.values())), st.booleans())
def test_export_then_import(data, ndim, precision, transposed):
    def axes(least, most):
        return data.draw(st.tuples(*[st.integers(least, most)] * ndim))

    groups, batch, out_channels, in_channels = (data.draw(st.integers(1, 9)) for _ in range(4))
    sizes = axes(1, 5), axes(8, 99), axes(1, 4), axes(1, 3), axes(0, 3)
    call = Call(groups, batch, groups * out_channels, groups * in_channels, *sizes, transposed, axes(0, 1))
    try:
        use = call.use("model", precision, data.draw(st.sampled_from(["fwd", "bwd_data", "bwd_weights"])))
    except UnusableError:
        assume(False)
    (command,) = export_commands([use, use._replace(model="other")])
    assert read(command).uses == {use}
    assert shlex.join(command.split()) == command


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows(tmp_path, encoding):
    (tmp_path / "unet.log").write_bytes(f"{COMMAND}\r\n".encode(encoding))
    assert read_logs([tmp_path / "unet.log"]).uses == ((SHAPE, "unet", "fp32", "fwd", ""),)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no MIOpenDriver convolution"),
        ("MIOpenDriver conv -n x", r"a\.log:1: --batchsize"),
        (f"# {COMMAND}", "commented out"),
        ("x" * (MAX_LINE_CHARS + 1), "characters long"),
    ],
    ids=["empty", "unusable", "comment", "endless"],
)
def test_a_log_without_a_usable_command_is_bad_input(tmp_path, text, message):
    (tmp_path / "a.log").write_text(text)
    with pytest.raises(InputError, match=message):
        read_logs([tmp_path / "a.log"])


def test_real_command_lists(shared_data):
    """They state every flag by its long name, so a few lines can read them independently."""
    paths = sorted((shared_data / "conv/miopen_long_flags").iterdir())
    lines = [line for path in paths for line in path.read_text().splitlines()]
    assert len(lines) == 381
    for line in lines:
        flag = {name: int(value) for name, value in re.findall(r"--(\w+) (\d+)", line)}
        (use,) = read(line).uses
        shape = use.shape
        counts = ("group_count", "batchsize", "out_channels", "in_channels")
        assert shape[:4] == tuple(flag[name] for name in counts)
        stems = ("fil", "in", "conv_stride", "dilation", "pad")
        sizes = [shape.kernel, shape.input, shape.stride, shape.dilation, shape.padding]
        assert sizes == [(flag[f"{stem}_h"], flag[f"{stem}_w"]) for stem in stems]
        assert use.direction == {1: "fwd", 2: "bwd_data", 4: "bwd_weights"}[flag["forw"]]
        assert use.precision == ("fp16" if " convfp16 " in line else "fp32")


def test_real_logs(shared_data):
    collection = read_logs(sorted((shared_data / "conv/miopen_logs").iterdir()))
    found = {(use.precision, use.direction, *use.shape[:7]) for use in collection.uses}
    assert found == {
        ("bf16", "fwd", 1, 1, 3, 128, (3, 3, 3), (131, 258, 258), (129, 256, 256)),
        ("bf16", "fwd", 1, 1, 128, 1024, (3, 3, 3), (16, 34, 60), (16, 34, 60)),
        ("bf16", "fwd", 1, 1, 384, 192, (1, 1, 1), (1, 104, 152), (1, 104, 152)),
        ("bf16", "fwd", 1, 1, 192, 192, (3, 1, 1), (5, 104, 152), (2, 104, 152)),
        ("bf16", "fwd", 1, 1, 160, 160, (3, 3, 3), (18, 274, 370), (16, 272, 368)),
        ("fp16", "bwd_data", 1, 1, 256, 512, (2, 2), (18, 18), (9, 9)),
        ("fp32", "fwd", 1, 32, 64, 64, (3, 3), (256, 256), (256, 256)),
        ("bf16", "fwd", 1, 32, 64, 64, (3, 3), (256, 256), (256, 256)),
        ("fp32", "fwd", 1, 100, 64, 64, (3, 3), (128, 128), (126, 126)),
    }
    assert sum(source.commands for source in collection.sources) == 14


def test_real_commands_survive_export(shared_data):
    collection = read_logs(sorted((shared_data / "conv").glob("miopen_*/*")))
    assert not any(source.left_out for source in collection.sources)
    assert read(*export_commands(collection.uses)).uses == {
        u._replace(model="model") for u in collection.uses
    }


@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        ("--out_layout NCHW", ""),
        ("-I NHWC -f nhwc --out_layout=NHWC", "NHWC"),
        ("--in_layout NHWC", "NHWC/NCHW/NCHW"),
        ("--in_layout NHWC -m trans", "NCHW/NCHW/NHWC"),
        ("--spatial_dim 3 -I NDHWC -f NDHWC -O NDHWC", "NDHWC"),
    ],
)
def test_layouts_are_kept(flags, layout):
    assert only(f"-F 1 {flags}").layout == layout


def test_a_word_that_is_no_layout_is_reported():
    assert read("conv -I $(id)").left_out == ["log:1: --in_layout is '$(id)', not a layout such as NHWC"]
