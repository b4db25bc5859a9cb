"""A bare copy of a git source, to read commits and trees from."""

import os
import re
import subprocess
from datetime import datetime
from pathlib import Path

from gpubench_ops.errors import JobFailed
from gpubench_ops.filelock import lock
from gpubench_ops.home import state_folder
from gpubench_ops.records import Revision, Source, Status, content_id

_TIMEOUT_S = 1800
_COMMIT = re.compile(r"[0-9a-f]{7,40}")
_FORMAT = "--format=%H%x00%cI%x00%s"


def without_password(text: str) -> str:
    return re.sub(r"(?<=://)[^/@\s]+@", "", text)


def git(folder: Path, *arguments: str) -> str:
    try:
        done = subprocess.run(
            ["git", "-C", str(folder), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
            env={**os.environ, "GIT_TERMINAL_PROMPT": "0"},
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise JobFailed(Status.BUILD_FAILED, without_password(f"git cannot be run: {error}")) from None
    if done.returncode:
        raise JobFailed(Status.BUILD_FAILED, without_password(f"git {arguments[0]}: {done.stderr.strip()}"))
    return done.stdout.strip()


class GitMirror:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._url = source.git or str(source.path)
        self._folder = state_folder("sources", content_id(self._url))
        with lock(self._folder / "gpubench.lock"):
            if not (self._folder / "HEAD").exists():
                git(self._folder, "init", "--quiet", "--bare")
                git(self._folder, "config", "gc.auto", "0")  # a force-pushed commit may be a last good build

    def _fetch(self, *refs: str) -> None:
        with lock(self._folder / "gpubench.lock"):
            git(
                self._folder,
                "fetch",
                "--quiet",
                "--force",
                "--no-tags",
                "--update-shallow",
                "--",
                self._url,
                *refs,
            )

    def has(self, commit: str) -> bool:
        try:
            return bool(_COMMIT.fullmatch(commit)) and git(self._folder, "cat-file", "-t", commit) == "commit"
        except JobFailed:
            return False

    def tip(self, ref: str, as_of: datetime | None = None) -> Revision:
        """A branch or pull request as it stood at `as_of`. A tag or a commit is the same on every date."""
        if _COMMIT.fullmatch(ref):
            return self.revision(ref)
        local = f"refs/gpubench/{content_id(ref)}"
        self._fetch(f"+{ref}:{local}")
        is_tag = "\ttag '" in (self._folder / "FETCH_HEAD").read_text()
        before = [f"--before={as_of.isoformat()}"] if as_of and not is_tag else []
        if found := self._log("-1", "--first-parent", *before, local):
            return found[0]
        raise JobFailed(Status.BUILD_FAILED, f"{ref} has no commit as old as {as_of:%Y-%m-%d %H:%M} UTC")

    def revision(self, commit: str) -> Revision:
        if not self.has(commit):
            # A server gives a commit by its full name only, so a short one is sought in the branches.
            own_ref = "HEAD" if _COMMIT.fullmatch(self._source.ref) else self._source.ref
            self._fetch("+refs/heads/*:refs/heads/*", f"+{own_ref}:refs/gpubench/latest")
        if not self.has(commit) and re.fullmatch(r"[0-9a-f]{40}", commit):
            self._fetch(commit)
        if not self.has(commit):
            raise JobFailed(Status.BUILD_FAILED, f"{without_password(self._url)} has no commit {commit}")
        return self._log("-1", commit)[0]

    def between(self, good: str, bad: str) -> list[Revision]:
        """From `good` to `bad` along the branch itself; just those two if one did not grow from the other."""
        first, last = self.revision(good), self.revision(bad)
        path = self._log("--first-parent", "--ancestry-path", "--reverse", f"{first.commit}..{last.commit}")
        return [first, *(path or [last])]

    def write_tar(self, commit: str, target: Path) -> None:
        git(self._folder, "archive", "--format=tar", f"--output={target}", self.revision(commit).commit)

    def _log(self, *arguments: str) -> list[Revision]:
        entries = (
            line.split("\0")
            for line in git(self._folder, "log", _FORMAT, *arguments, "--").split("\n")
            if line
        )
        return [
            Revision(
                source=self._source, commit=commit, subject=subject, committed_at=datetime.fromisoformat(at)
            )
            for commit, at, subject in entries
        ]
