"""Turns a source into one revision, and a revision into files."""

import hashlib
import http.client
import io
import logging
import tarfile
import tempfile
import urllib.parse
import urllib.request
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from gpubench_ops.errors import BuildFailed, JobFailed
from gpubench_ops.home import state_folder, write_atomically
from gpubench_ops.host.secrets import request_for, without_password
from gpubench_ops.llama.build.git_mirror import GitMirror, git
from gpubench_ops.llama.build.source_files import (
    Contents,
    SourceFile,
    check_size,
    files_in_archive,
    files_in_folder,
    sync,
)
from gpubench_ops.records import Revision, Source, content_id
from gpubench_ops.records.commits import SNAPSHOT_PREFIX, same_commit

log = logging.getLogger(__name__)


def resolve(source: Source, as_of: datetime | None = None) -> Revision:
    """Returns a source's revision at a time. Only a git URL has a past: a tree or an archive is taken as it is
    now.
    """
    if source.git:
        return GitMirror(source).tip(source.ref, as_of)
    if source.path is None:
        return _archive_revision(source)
    if source.ref != "HEAD" or _is_clean_checkout(source.path):
        return GitMirror(source).tip(source.ref)
    return Revision(
        source=source,
        commit=_snapshot(files_in_folder(source.path, _known_to_git(source.path), llama=not source.project)),
        subject=str(source.path),
    )


def check_out(revision: Revision, folder: Path) -> None:
    contents: Contents = "project" if revision.source.project else "llama.cpp"
    if not revision.commit.startswith(SNAPSHOT_PREFIX):
        with tempfile.TemporaryDirectory(dir=state_folder("scratch")) as scratch:
            GitMirror(revision.source).write_tar(revision.commit, Path(scratch, "tree.tar"))
            sync(files_in_archive(Path(scratch, "tree.tar"), contents), folder)
        return
    snapshot = _snapshot_path(revision.commit)
    if not snapshot.exists() and not same_commit(resolve(revision.source).commit, revision.commit):
        raise BuildFailed(f"the source no longer has the contents of {revision.commit}")
    snapshot.touch()
    sync(files_in_archive(snapshot, contents), folder)


def _is_clean_checkout(folder: Path) -> bool:
    try:
        return git(folder, "rev-parse", "--show-prefix") == "" and not git(folder, "status", "--porcelain")
    except JobFailed:
        return False


def _known_to_git(folder: Path) -> list[str] | None:
    """A checkout's files but for the ignored ones, such as builds and models. None outside git."""
    with suppress(JobFailed):
        if git(folder, "rev-parse", "--show-prefix") == "":
            return git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    return None


def _snapshot_path(commit: str) -> Path:
    return state_folder("builds", "snapshots") / f"{commit}.tar.gz"


def _snapshot(files: Iterable[SourceFile]) -> str:
    """Saves a tree's files, and returns their name. The tree may change before it is built, or built again."""
    ordered = sorted(files, key=lambda file: file.name)
    digest = hashlib.sha256()
    for file in ordered:
        digest.update(f"{file.name}\0{len(file.content)}\0".encode(errors="surrogateescape") + file.content)
    commit = SNAPSHOT_PREFIX + digest.hexdigest()[:12]
    if not _snapshot_path(commit).exists():
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as archive:
            for file in ordered:
                member = tarfile.TarInfo(str(file.name))
                member.size, member.mode = len(file.content), 0o755 if file.executable else 0o644
                archive.addfile(member, io.BytesIO(file.content))
        write_atomically(_snapshot_path(commit), packed.getvalue())
    _snapshot_path(commit).touch()  # it is planned now, so trimming spares it
    return commit


def _archive_revision(source: Source) -> Revision:
    location = str(source.archive)
    path = _download(location, source.sha256) if "://" in location else Path(location)
    try:
        digest = _sha256(path)
    except OSError as error:
        raise BuildFailed(f"{path}: {error.strerror}") from error
    if source.sha256 and digest != source.sha256.lower():
        raise BuildFailed(f"{without_password(location)} has SHA-256 {digest}, not {source.sha256}")
    known = state_folder("builds", "snapshots") / f"{digest}{'.project' * bool(source.project)}.name"
    if not (known.exists() and _snapshot_path(known.read_text()).exists()):
        write_atomically(
            known, _snapshot(files_in_archive(path, "packed project" if source.project else "llama.cpp"))
        )
    _snapshot_path(known.read_text()).touch()
    name = without_password(location).partition("?")[0].rpartition("/")[2]
    return Revision(source=source, commit=known.read_text(), subject=name)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _download(url: str, sha256: str | None) -> Path:
    """Downloads an archive. With a checksum it is fetched once; without one it may have changed, so each time."""
    path = state_folder("sources") / f"{content_id(url)}.archive"
    if sha256 and path.exists() and _sha256(path) == sha256.lower():
        return path
    log.info("Downloading %s", without_password(url))
    try:
        with urllib.request.urlopen(request_for(url), timeout=120) as response:
            check_size(without_password(url), [int(response.headers.get("Content-Length") or 0)])
            content = bytearray()
            while chunk := response.read(2**20):
                content += chunk
                check_size(without_password(url), [len(content)])
        write_atomically(path, bytes(content))
    except (http.client.InvalidURL, ValueError):  # their messages quote parts of the password
        raise BuildFailed(f"{without_password(url)} is not a valid URL") from None
    except (OSError, http.client.HTTPException) as error:
        raise BuildFailed(without_password(f"cannot download {url} ({error})")) from None
    return path


def revision_of(source: Source, build: str) -> Revision:
    """Returns the revision of an earlier build, by its name. Raises BuildFailed if the source lacks it."""
    if build.startswith(SNAPSHOT_PREFIX):
        return Revision(source=source, commit=build)
    if source.archive:
        raise BuildFailed(f"an archive has no commit {build}")
    return GitMirror(source).revision(build)
