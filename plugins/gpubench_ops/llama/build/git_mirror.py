"""A bare copy of a git source, to read commits and trees from."""

import os
import re
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from gpubench_ops.errors import JobFailed
from gpubench_ops.filelock import lock
from gpubench_ops.home import state_folder
from gpubench_ops.host.secrets import without_password
from gpubench_ops.records import Revision, Source, Status, content_id

_TIMEOUT_S = 1800
_COMMIT = re.compile(r"[0-9a-f]{7,40}")
_FORMAT = "--format=%H%x00%P%x00%cI%x00%s"
_OTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")  # set inside a git hook


def pull_request_ref(ref: str) -> str:
    """Spells `pr/123` or `#123` as GitHub's ref. Any other name stays as it is."""
    return re.sub(r"^(?:pr/|#)(\d+)$", r"refs/pull/\1/head", ref, flags=re.IGNORECASE)


def git(folder: Path, *arguments: str, variables: Mapping[str, str] | None = None) -> str:
    inherited = {name: value for name, value in os.environ.items() if name not in _OTHER_REPOSITORY}
    try:
        done = subprocess.run(
            ["git", "-C", str(folder), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
            env={**inherited, **(variables or {}), "GIT_TERMINAL_PROMPT": "0"},
        )
    except FileNotFoundError:
        raise JobFailed(
            Status.BUILD_FAILED, "git is not installed: install it, or give the source as an `archive`"
        ) from None
    except subprocess.TimeoutExpired:
        raise JobFailed(Status.BUILD_FAILED, f"git {arguments[0]} took over {_TIMEOUT_S} s") from None
    if done.returncode:
        raise JobFailed(Status.BUILD_FAILED, without_password(f"git {arguments[0]}: {done.stderr.strip()}"))
    return done.stdout.strip()


class GitMirror:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._url = source.git or str(Path(source.path or "").absolute())
        # A stored result's source has no password, and must lead to the same commits.
        self._folder = state_folder("sources", content_id(without_password(self._url)))
        with lock(self._folder / "gpubench.lock"):
            if not (self._folder / "HEAD").exists():
                git(self._folder, "init", "--quiet", "--bare")
                git(self._folder, "config", "gc.auto", "0")  # a force-pushed commit may be a last good build

    def _fetch(self, *refs: str) -> str:
        """Fetches refs, and returns git's description of what came."""
        options = ("--quiet", "--force", "--no-tags", "--update-shallow")
        with lock(self._folder / "gpubench.lock"):
            git(self._folder, "fetch", *options, "--", self._url, *refs)
            return (self._folder / "FETCH_HEAD").read_text(errors="replace")

    def has(self, commit: str) -> bool:
        try:
            return bool(_COMMIT.fullmatch(commit)) and git(self._folder, "cat-file", "-t", commit) == "commit"
        except JobFailed:
            return False

    def tip(self, ref: str, as_of: datetime | None = None) -> Revision:
        """Returns a branch or pull request as it stood at `as_of`. A tag or a commit is the same on every date."""
        if self.has(ref):
            return self.revision(ref)
        local = f"refs/gpubench/{content_id(ref)}"
        try:
            is_tag = "\ttag '" in self._fetch(f"+{ref}:{local}")  # a name may look like a commit: 20260301
        except JobFailed:
            if _COMMIT.fullmatch(ref):
                return self.revision(ref)
            raise
        if self.has(ref):
            return self.revision(ref)
        before = [f"--before={as_of.isoformat()}"] if as_of and not is_tag else []
        if found := self._log("-1", "--first-parent", *before, local):
            if ref.startswith("refs/pull/") and found != self._log("-1", local):
                self._check_is_its_own(found[0], ref, as_of)
            return found[0]
        raise JobFailed(Status.BUILD_FAILED, f"{ref} has no commit as old as {as_of:%Y-%m-%d %H:%M} UTC")

    def _check_is_its_own(self, revision: Revision, ref: str, as_of: datetime | None) -> None:
        """A rebase dates all of a pull request's commits anew. What is older is the branch that it is meant for."""
        if self.merge_base(revision.commit, self.tip("HEAD").commit) == revision.commit:
            reason = (
                f"{ref} had none of its present commits on {as_of:%Y-%m-%d}: it was rebased or opened later"
            )
            raise JobFailed(Status.BUILD_FAILED, reason)

    def named(self, name: str) -> Revision:
        """Returns the commit of a name as people type it: a ref, `pr/NUMBER` or a hash, with any `~1` or `^`."""
        ref, steps = re.fullmatch(r"(.*?)([~^][~^\d]*|)", name, re.DOTALL).groups()  # type: ignore[union-attr]
        try:
            tip = self.tip(pull_request_ref(ref)).commit
            return self.revision(git(self._folder, "rev-parse", "--verify", f"{tip}{steps}^{{commit}}"))
        except JobFailed as failure:
            if not re.search("find remote ref|invalid refspec|single revision", failure.reason):
                raise
        raise JobFailed(
            Status.BUILD_FAILED, f"{without_password(self._url)} has no such branch, tag or commit"
        )

    def merge_base(self, one: str, other: str) -> str:
        return git(self._folder, "merge-base", one, other)

    def revision(self, commit: str) -> Revision:
        if not self.has(commit):
            # A server gives a commit by its full name only, so a short one is sought in the branches.
            self._fetch("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
        for ref in (self._source.ref, commit):
            if not self.has(commit):
                with suppress(JobFailed):  # a pull request may be gone
                    self._fetch(f"+{ref}:refs/gpubench/{content_id(ref)}")
        if not self.has(commit):
            raise JobFailed(Status.BUILD_FAILED, f"{without_password(self._url)} has no commit {commit}")
        return self._log("-1", commit)[0]

    def between(self, good: str, bad: str) -> list[Revision]:
        """Returns the first-parent commits from `good` to `bad`, both included.

        If the history was rewritten, `good` is followed by the commit from which `bad` branches off.
        """
        first, last = self.revision(good), self.revision(bad)
        path = self._log("--first-parent", "--reverse", f"{first.commit}..{last.commit}")
        fork = path[0].parent if path else None
        if fork is None:  # `bad` is the older one, or they share no history
            return [first, last]
        return [first, *([] if fork == first.commit else [self.revision(fork)]), *path]

    def reverted(self, commit: str, onto: str) -> Revision | None:
        """Returns `onto` with a commit taken out again, as `git revert` would. None if that conflicts.

        The revert is on no branch, and has the same hash whenever it is made. If it changes nothing, it is `onto`.
        """
        culprit, tip = self.revision(commit), self.revision(onto)
        if culprit.parent is None or tip.committed_at is None:
            return None
        signature = {"NAME": "gpubench", "EMAIL": "gpubench@localhost", "DATE": tip.committed_at.isoformat()}
        variables = {f"GIT_{who}_{k}": v for who in ("AUTHOR", "COMMITTER") for k, v in signature.items()}
        with tempfile.TemporaryDirectory(dir=state_folder("scratch")) as scratch:
            variables["GIT_INDEX_FILE"], patch = f"{scratch}/index", f"{scratch}/patch"
            git(
                self._folder,
                "diff-tree",
                "--binary",
                "-M",
                f"--output={patch}",
                culprit.commit,
                culprit.parent,
            )
            git(self._folder, "read-tree", tip.commit, variables=variables)
            try:
                if Path(patch).stat().st_size:
                    git(
                        self._folder,
                        "apply",
                        "--cached",
                        "--3way",
                        "--whitespace=nowarn",
                        patch,
                        variables=variables,
                    )
                tree = git(self._folder, "write-tree", variables=variables)
            except JobFailed:
                return None
        if tree == git(self._folder, "rev-parse", f"{tip.commit}^{{tree}}"):
            return tip
        words = ("--no-gpg-sign", "-p", tip.commit, "-m", f'Revert "{culprit.subject}"', tree)
        return self.revision(git(self._folder, "commit-tree", *words, variables=variables))

    def write_tar(self, commit: str, target: Path) -> None:
        git(self._folder, "archive", "--format=tar", f"--output={target}", self.revision(commit).commit)

    def _log(self, *arguments: str) -> list[Revision]:
        entries = (
            line.split("\0", 3)
            for line in git(self._folder, "log", _FORMAT, *arguments, "--").split("\n")
            if line
        )
        return [
            Revision(
                source=self._source,
                commit=commit,
                subject=subject,
                parent=parents.partition(" ")[0] or None,
                merged=next(iter(parents.split()[1:]), None),
                committed_at=datetime.fromisoformat(at),
            )
            for commit, parents, at, subject in entries
        ]
