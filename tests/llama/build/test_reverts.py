"""Real git takes a commit out of a later one, on no branch."""

import pytest

from gpubench_ops.llama.build.git_mirror import GitMirror
from gpubench_ops.llama.build.source import check_out
from gpubench_ops.records import Source
from tests.llama.tiny_source import git

LINES = [f"line {number}\n" for number in range(20)]


class History:
    def __init__(self, folder):
        self.folder, self.lines = folder, list(LINES)
        folder.mkdir()
        git(folder, "init", "--quiet")
        self.edit(0, LINES[0])
        self.culprit = self.edit(10, "slow\n")
        self.mirror = GitMirror(Source(git=str(folder), project="ours"))

    def edit(self, number, line):
        self.lines[number] = line
        (self.folder / "kernel.c").write_text("".join(self.lines))
        git(self.folder, "add", "--all")
        git(self.folder, "commit", "--quiet", "--message", f"Edit line {number}")
        return git(self.folder, "rev-parse", "HEAD").strip()


@pytest.fixture
def history(tmp_path):
    return History(tmp_path / "ours")


def test_a_revert_keeps_later_work_and_has_one_hash(history, tmp_path):
    tip = history.edit(12, "later, and within the patch's context\n")
    revert = history.mirror.reverted(history.culprit, tip)
    check_out(revert, tmp_path / "work")
    assert (tmp_path / "work/kernel.c").read_text() == "".join([*LINES[:12], *history.lines[12:]])
    assert (revert.parent, history.mirror.reverted(history.culprit, tip).commit) == (tip, revert.commit)
    assert git(history.folder, "rev-parse", "HEAD").strip() == tip


def test_a_commit_whose_lines_have_changed_does_not_revert(history):
    assert history.mirror.reverted(history.culprit, history.edit(10, "still slow\n")) is None


def test_a_commit_that_is_out_already_leaves_the_build_as_it_is(history):
    history.edit(10, LINES[10])
    tip = history.edit(2, "later\n")
    assert history.mirror.reverted(history.culprit, tip).commit == tip
