import hashlib
import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from gpubench_ops.cli.main import main
from gpubench_ops.suites.conv.dataset import DATASET_FILES, read_dataset
from gpubench_ops.suites.conv.miopen import COMMANDS_FILE, render_commands
from gpubench_ops.suites.conv.versions import current_versions, read_uses
from tests.suites.conv.ck_loader import load

MANUAL = Path(__file__).parents[3] / "docs" / "conv-datasets.md"


@pytest.fixture
def conv(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(arguments, out="out"):
        code = main(["conv", *arguments.split(), "--out", out, "--json"])
        return code, json.loads(capsys.readouterr().out)

    return run


def write_log(name, *flags):
    Path(name).write_text("".join(f"MIOpenDriver {words}\n" for words in flags))


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def query(home, sql):
    with closing(sqlite3.connect(home / "warehouse.db")) as database:
        return database.execute(sql).fetchall()


def test_small_mode_and_then_a_failure(conv):
    torch = pytest.importorskip("torch")
    code, version = conv("--mode small")
    assert (code, version["torch"], len(version["sources"])) == (0, torch.__version__, 14)
    good = contents("out")
    assert version["sha256"] == hashlib.sha256(b"".join(good[n] for n in DATASET_FILES.values())).hexdigest()
    for ndim, name in DATASET_FILES.items():
        problems, skipped = load(good[name], ndim)
        assert (len(problems), skipped) == (version[f"rows_{ndim}d"], [])
    assert b"\n2,1,1,64,3,7,7,224,224,112,112,2,2,1,1,3,3,3,3,resnet18_2D_fwd\n" in good[DATASET_FILES[2]]

    assert conv("--model-configs out/model_configs_2d.csv out/model_configs_3d.csv -j 2", out="again")[0] == 0
    assert contents("again") == good
    assert conv("--from-log out/miopen_driver_commands.txt", out="imported")[0] == 0
    assert read_dataset(Path("imported")) == read_dataset(Path("out"))

    Path("more.csv").write_text("model,batch_size,height,width\nalexnet,1,8,8\n")
    code, version = conv("--mode small --model-configs more.csv")
    assert code == 1 and "alexnet_b1_8x8_fp32" in version["refusals"][0]
    assert contents("out") == good


def test_versions_keep_changes_and_the_models_of_each_shape(conv, home):
    write_log("unet.log", "conv -n 1 -F 1", "conv -n 2 -F 1", "conv -n x", "pool -n 1")
    write_log("vae.log", "convfp16 -n 1 -F 2")
    code, version = conv("--from-log unet.log vae.log")
    assert (code, version["rows_2d"], version["rows_3d"]) == (0, 2, 0)
    assert version["sources"][0]["left_out"] == ["unet.log:3: --batchsize is 'x', not a whole number"]
    write_log("unet.log", "conv -n 1 -F 1", "conv -n 3 -F 1")
    for _ in range(2):
        assert conv("--from-log unet.log vae.log")[0] == 0
    changes = "SELECT batch_size, change FROM conv_changes JOIN conv_shapes ON id = shape_id ORDER BY 1, 2"
    assert query(home, changes) == [(1, "added"), (2, "added"), (2, "removed"), (3, "added")]
    assert query(home, "SELECT count(*) FROM conv_uses") == [(6,)]
    (documented,) = re.findall(r"```sql\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    assert [row[1:] for row in query(home, documented)] == [
        ("unet", "fp32", "fwd"),
        ("vae", "fp16", "bwd_data"),
        ("unet", "fp32", "fwd"),
    ]


def test_a_dataset_from_another_tool_is_protected_too(conv):
    Path("out").mkdir()
    rows = [f"2,1,{batch},8,3,3,3,8,8,6,6,1,1,1,1,0,0,0,0,x\r\n" for batch in (1, 2, 2, 3, 2**40)]
    Path("out", DATASET_FILES[2]).write_text("# theirs\n" + "".join(rows), newline="")
    theirs = contents("out")
    write_log("a.log", "conv")
    code, version = conv("--from-log a.log")
    assert code == 1 and "from 3 to 1 rows" in version["refusals"][0]
    assert contents("out") == theirs
    code, version = conv("--from-log a.log --allow-shrink")
    assert (code, version["added"], version["removed"]) == (0, 1, 3)


@pytest.mark.parametrize(
    ("arguments", "out", "message"),
    [
        ("", "out", "give --mode"),
        ("--from-log a.log --mode small", "out", "takes no --mode"),
        ("--mode small --host box", "out", "--host needs --env"),
        ("--from-log absent.log", "out", "absent.log"),
        ("--model-configs a.log", "out", "no column named model"),
        ("--mode small --gpus 0", "out", "needs --miopen"),
        ("--mode small -j 0", "out", "--jobs must be"),
        ("--mode small", "a.log/out", "must be a folder"),
    ],
)
def test_bad_usage(conv, arguments, out, message):
    write_log("a.log", "conv")
    code, document = conv(arguments, out)
    assert code == 2 and message in document["error"]
    assert not Path("out").exists()


def test_layouts_are_kept_from_log_to_command(conv, warehouse):
    layouts = "--in_layout NHWC --fil_layout NHWC --out_layout NHWC"
    write_log("a.log", "conv -n 1 -F 1", f"conv -n 1 -F 1 {layouts}")
    assert conv("--from-log a.log")[1]["rows_2d"] == 1
    published = Path("out", COMMANDS_FILE).read_bytes()
    assert [layouts in line for line in published.decode().splitlines()] == [False, True]
    with warehouse.reading() as session:
        assert render_commands(read_uses(session, current_versions(session)[0])) == published
