"""`gpubench compare --measure` with no config, on real git and CMake. The fake llama.cpp's speeds are made up."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from gpubench_ops.cli.main import main
from tests import fake_llama
from tests.container_fixtures import busybox_image, engine  # noqa: F401
from tests.fake_machine import _CMAKE_LISTS, machine  # noqa: F401
from tests.llama_jobs import set_gpus

ONE_TEST = ("--prompts", "8", "--test", "pp8")


@pytest.fixture
def compare(tmp_path, gdn_model, monkeypatch, capsys):
    set_gpus(monkeypatch)
    monkeypatch.chdir(tmp_path)

    def run(*words, code=0):
        found = main(["compare", *map(str, words), "--measure", "--model", str(gdn_model)])
        said = capsys.readouterr()
        assert found in (code if isinstance(code, tuple) else [code]), said.out + said.err
        return json.loads(said.out) if "--json" in words else said.out or said.err

    return run


def programs(folder, **behaviour):
    return fake_llama.install(folder, devices="", **behaviour)


def change_of(answer):
    return round(next(row["change_pct"] for row in answer["series"] if row["metric"] == "tokens_per_s"))


@pytest.fixture
def branch(tmp_path, monkeypatch, compare):
    """The branch `mine` gains 8% over where it left master, which has since gained 20%."""
    tree = tmp_path / "llama.cpp"

    def git(*words):
        who = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        subprocess.run(["git", *who, *words], cwd=tree, check=True, capture_output=True)

    def commit(pp):
        programs(tree / "tools", pp=pp)
        git("add", "--all")
        git("commit", "--message", f"Run at {pp}")

    (tree / "tools/completion").mkdir(parents=True)
    (tree / "tools/completion/main.cpp").touch()
    (tree / "CMakeLists.txt").write_text(_CMAKE_LISTS)
    git("init", "--initial-branch", "master")
    commit(1000)
    git("branch", "mine")
    commit(1200)
    git("checkout", "mine")
    commit(1080)
    monkeypatch.chdir(tree)
    return tree


def test_revisions_the_merge_base_and_uncommitted_edits(branch, compare):
    speed = (*ONE_TEST, "--suite", "gdn", "--json")
    assert change_of(compare("HEAD~1", "HEAD", *speed)) == 8
    answer = compare("master", "mine", *speed)
    assert change_of(answer) == 8 and "master has moved on" in answer["notes"][0]
    assert change_of(compare("master", "mine", "--exact", *speed, code=1)) == -10
    programs(branch / "tools", pp=1500)
    assert change_of(compare("master", ".", *speed)) == 50
    assert "uncommitted" in " ".join(compare("master", "mine", *speed)["notes"])


def test_a_gain_in_noise_comes_back_within_two_points_in_one_block(tmp_path, compare):
    old, new = (programs(tmp_path / name, pp=pp, noise=0.005) for name, pp in (("old", 1000), ("new", 1080)))
    block = compare(old, new, *ONE_TEST)
    change, low, high = map(
        float, re.search(r"([-+][\d.]+)% \(([-+][\d.]+)% to ([-+][\d.]+)%\)", block).groups()
    )
    assert abs(change - 8) < 2 and max(high - change, change - low) <= 2.1
    assert "**Output:** agrees" in block and "gdn-tiny" in block and str(tmp_path) not in block


def test_fast_and_wrong_fails(tmp_path, compare):
    old, new = programs(tmp_path / "old"), programs(tmp_path / "new", pp=2000, wrong="decode")
    assert "**Output: wrong**" in compare(old, new, *ONE_TEST, code=1)


def test_one_pair_passes_nothing_and_says_what_would_settle_it(tmp_path, compare):
    old, new = programs(tmp_path / "old"), programs(tmp_path / "new", pp=500)
    block = compare(old, new, *ONE_TEST, "--suite", "gdn", "--max-pairs", "1", code=3)
    assert "**Gate: cannot tell.**" in block and "try --max-pairs 30" in block


def test_a_stated_tolerance_accepts_a_loss_within_it(tmp_path, compare):
    old, new = programs(tmp_path / "old"), programs(tmp_path / "new", pp=900)
    answer = compare(old, new, *ONE_TEST, "--suite", "gdn", "--tolerance", "12%", "--json")
    assert (answer["series"][0]["outcome"], answer["gate"]["result"]) == ("worse", "pass")


def test_repeats_are_the_processes_of_each_side_of_a_pair(tmp_path, compare):
    old, new = programs(tmp_path / "old"), programs(tmp_path / "new", calls=tmp_path / "calls")
    compare(old, new, *ONE_TEST, "--suite", "gdn", "--max-pairs", "1", "--repeats", "4", code=3)
    assert len(fake_llama.calls(tmp_path / "calls")) == 1 + 4  # after the warm-up


@pytest.mark.parametrize(("lacking", "code"), [(["new"], 1), (["old"], 3), (["old", "new"], 3)])
def test_an_output_check_that_cannot_run_is_named_as_such_and_is_no_pass(tmp_path, compare, lacking, code):
    old, new = programs(tmp_path / "old"), programs(tmp_path / "new")
    for side in lacking:
        (tmp_path / side / "llama-perplexity").unlink()
    block = compare(old, new, *ONE_TEST, code=code)
    assert "**Output: the check could not run**" in block and "wrong" not in block


def test_between_environments_the_server_must_start_and_answer(machine, tmp_path, compare):  # noqa: F811
    new = fake_llama.install(tmp_path / "new")
    assert "**Server:** starts and answers." in compare("radv", new, *ONE_TEST)
    (new / "llama-server").write_text(
        "#!/bin/sh\necho 'libcurl.so.4: cannot open shared object' >&2; exit 127"
    )
    answer = compare("radv", new, *ONE_TEST, "--max-pairs", "1", "--json", code=1)
    failing = [row for row in answer["series"] if row["gate"] == "fail"]
    assert {row["suite"] for row in failing} == {"server"} and "libcurl" in failing[0]["new_basis"]["reason"]
    assert failing[0]["outcome"] == "newly failing" and answer["id"]


def test_a_budget_fails_the_new_side_however_the_old_one_did(machine, tmp_path, compare):  # noqa: F811
    machine.write_config(alerts={"budgets": [{"metric": "tokens_per_s", "at_least": 1100}]})
    old, new = programs(tmp_path / "old"), programs(tmp_path / "new")
    block = compare(old, new, *ONE_TEST, "--suite", "gdn", "--max-pairs", "1", code=1)
    assert "outside its budget (at least 1,100)" in block


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--exact", "--exact is for a git revision"),
        ("--test pp512 --test tg129", "no test of these jobs matches 'tg129'"),
        ("--suite load_time --prompts 8", "--prompts is for the suite gdn"),
        ("--suite gdn --suite vram_sweep", "the suite vram_sweep has no job"),
        ("--suite gdn --flag ctx-size=4096", "context is not used by gdn"),
    ],
)
def test_an_option_that_reaches_no_job_is_refused(tmp_path, compare, words, message):
    assert message in compare(programs(tmp_path / "old"), programs(tmp_path / "new"), *words.split(), code=2)


def test_sides_that_are_nothing_are_named(tmp_path, compare, branch):
    assert "is no folder" in compare("./nowhere", "master", code=2)
    assert "above 0" in compare("master", "mine", "--precision", "0", code=2)


def test_an_image_that_is_in_no_config_gates_by_its_exit_code(tmp_path, compare, busybox_image):  # noqa: F811
    """It holds no llama.cpp, so it must not pass as the new side, and nothing is fixed if it is the old one."""
    good, image = programs(tmp_path / "good"), f"podman:{busybox_image}"
    assert "**New failures:**" in compare(good, image, "--backend", "cpu", "--prompts", "8", code=1)
    assert "Fixed" not in compare(image, good, "--backend", "cpu", "--prompts", "8", code=1)


def title_of(block):
    return block.removeprefix("### ").partition(":")[0]


@pytest.mark.parametrize(
    ("folders", "builds", "title"),
    [
        (("a/bin", "b/bin"), ("aaaaaaa", "bbbbbbb"), "build bbbbbbb against build aaaaaaa"),
        (("cuda/bin", "hip/bin"), ("aaaaaaa",) * 2, "build aaaaaaa in hip against build aaaaaaa in cuda"),
        (("a/b/bin", "c/b/bin"), ("aaaaaaa",) * 2, "the new build aaaaaaa against the old build aaaaaaa"),
        (("a/bin", "user/bin"), ("aaaaaaa",) * 2, "the new build aaaaaaa against the old build aaaaaaa"),
    ],
)
def test_the_title_names_builds_and_not_bin(tmp_path, monkeypatch, compare, folders, builds, title):
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    sides = [programs(tmp_path / folder, build=build) for folder, build in zip(folders, builds, strict=True)]
    assert title_of(compare(*sides, *ONE_TEST, "--suite", "gdn", "--max-pairs", "1", code=3)) == title


def test_the_title_names_a_working_trees_branch(branch, compare):
    one_pair = (*ONE_TEST, "--suite", "gdn", "--max-pairs", "1")
    assert title_of(compare("master", "HEAD", *one_pair, code=3)) == "mine against master"
    Path("edit").touch()
    assert title_of(compare("master", ".", *one_pair, code=3)) == "mine with edits against master"


def only_a_command(folder, monkeypatch):
    monkeypatch.chdir(folder)
    rate = {"rate": {"better": "higher", "pattern": "rate: ([0-9]+)"}}
    config = {
        "hosts": {"box": {"environments": {"a": {}, "b": {"variables": {"RATE": "70"}}}}},
        "suites": {
            "command": {"benchmarks": {"own": {"command": "echo rate: ${RATE:-100}", "metrics": rate}}}
        },
    }
    (folder / "gpubench.yaml").write_text(json.dumps(config))


def rates(capsys):
    rows = json.loads(capsys.readouterr().out)["series"]
    assert {row["suite"] for row in rows} == {"command"}
    return [(row["old"], row["new"]) for row in rows if row["metric"] == "rate"]


def test_a_config_of_commands_alone_compares_those(tmp_path, monkeypatch, capsys):
    only_a_command(tmp_path, monkeypatch)
    main(["compare", "a", "b", "--measure", "--max-pairs", "1", "--json"])
    assert rates(capsys) == [(100, 70)]


def test_a_config_of_commands_alone_runs_those_in_an_image(tmp_path, monkeypatch, capsys, busybox_image):  # noqa: F811
    only_a_command(tmp_path, monkeypatch)
    main(["compare", "b", f"podman:{busybox_image}", "--measure", "--max-pairs", "1", "--json"])
    assert rates(capsys) == [(70, 70)]  # it takes the variables of the environment that it is compared with
