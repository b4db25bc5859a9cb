import base64
import hashlib
import http.server
import io
import logging
import os
import shutil
import subprocess
import tarfile
import threading
import zipfile
from datetime import UTC, datetime

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpubench_ops.errors import JobFailed
from gpubench_ops.host.secrets import without_password
from gpubench_ops.llama.build import source_files
from gpubench_ops.llama.build.git_mirror import GitMirror
from gpubench_ops.llama.build.source import check_out, resolve
from gpubench_ops.records import Source, Status
from tests.llama.tiny_source import FILES, commit, git, library, read_tree, write_tree


def march(day):
    return datetime(2026, 3, day, 23, tzinfo=UTC)


@pytest.fixture
def files_of(tmp_path):
    def checked_out(revision):
        check_out(revision, tmp_path / "work")
        return read_tree(tmp_path / "work")

    return checked_out


def reason_for(source, as_of=None):
    with pytest.raises(JobFailed) as raised:
        resolve(source, as_of)
    assert raised.value.status is Status.BUILD_FAILED
    return raised.value.reason


class Upstream:
    """Three commits on master, a side branch that is merged later than it was written, tags and a pull request."""

    def __init__(self, folder):
        self.folder, self.url = folder, folder.as_uri()
        self.first = commit(folder, "first", 2)
        git(folder, "switch", "--quiet", "--create", "side")
        self.side = commit(folder, "side", 5)
        git(folder, "switch", "--quiet", "master")
        self.second = commit(folder, "second", 4)
        git(folder, "tag", "--annotate", "--message", "release", "b1234")
        git(folder, "tag", "20260304")
        git(folder, "merge", "--quiet", "--strategy", "ours", "--message", "merge", "side", day=8)
        self.merge = git(folder, "rev-parse", "HEAD")
        git(folder, "switch", "--quiet", "--detach")
        self.pull = commit(folder, "pull", 9)
        git(folder, "update-ref", "refs/pull/7/head", "HEAD")
        git(folder, "switch", "--quiet", "master")

    def at(self, ref="HEAD"):
        return Source(git=self.url, ref=ref)


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    return Upstream(tmp_path_factory.mktemp("up stream"))


def test_a_branch_is_taken_as_it_stood_on_the_date(upstream, files_of):
    found = [resolve(upstream.at("master"), march(day)) for day in (3, 6, 20)]
    assert [revision.commit for revision in found] == [upstream.first, upstream.second, upstream.merge]
    assert (found[1].subject, found[1].committed_at.day) == ("second", 4)
    assert files_of(found[0]) == FILES
    assert "no commit as old as 2026-03-01" in reason_for(upstream.at(), march(1))


@pytest.mark.parametrize("ref", ["b1234", "refs/tags/b1234", "20260304", "short", "full"])
def test_a_tag_or_commit_is_the_same_on_every_date(upstream, ref):
    ref = {"short": upstream.second[:7], "full": upstream.second}.get(ref, ref)
    assert resolve(upstream.at(ref), march(1)).commit == upstream.second


def test_a_pull_request_is_built_also_on_a_host_that_never_fetched_it(upstream, home, files_of):
    revision = resolve(upstream.at("refs/pull/7/head"))
    shutil.rmtree(home)
    assert revision.commit == upstream.pull
    assert files_of(revision)["src/llama.c"] == library("pull")


def test_the_commits_between_two_follow_the_branch(upstream):
    between = GitMirror(upstream.at()).between(upstream.first[:9], upstream.merge[:9])
    assert [revision.commit for revision in between] == [upstream.first, upstream.second, upstream.merge]


def test_an_unknown_ref_is_named(upstream):
    assert "mastr" in reason_for(upstream.at("mastr"))
    assert "has no commit abcdef0" in reason_for(upstream.at("abcdef0"))


def test_a_commit_that_was_force_pushed_away_can_still_be_built(tmp_path, files_of):
    commit(tmp_path / "fork", "base", 1)
    commit(tmp_path / "fork", "good", 2)
    source = Source(git=str(tmp_path / "fork"))
    good = resolve(source)
    git(tmp_path / "fork", "commit", "--quiet", "--amend", "--message", "rewritten")
    assert resolve(source).subject == "rewritten"
    shutil.rmtree(tmp_path / "fork")
    assert files_of(good)["src/llama.c"] == library("good")


def test_a_clean_tree_is_its_commit_and_a_dirty_one_its_contents(tmp_path, files_of):
    tree = tmp_path / "tree"
    write_tree(tree, {".gitignore": "out/\n", "out/log": "ignored"})
    head = commit(tree, "first", 1)
    assert resolve(Source(path=tree)).commit == head
    write_tree(tree, {"src/llama.c": library("edited"), "src/new.c": "new", "model.gguf": "large"})
    (tree / "tools/main.c").unlink()
    dirty = resolve(Source(path=tree))
    write_tree(tree, {"out/log": "changed"})
    assert resolve(Source(path=tree)).commit == dirty.commit != head
    assert resolve(Source(path=tree, ref="master")).commit == head
    write_tree(tree, {"src/llama.c": library("edited after planning")})
    built = files_of(dirty)
    assert built["src/llama.c"] == library("edited")
    assert set(built) == {*FILES, ".gitignore", "src/new.c"} - {"tools/main.c"}


def test_without_git_a_tree_works_and_a_url_says_what_to_do(upstream, tmp_path, monkeypatch, files_of):
    tree = write_tree(tmp_path / "tree", {**FILES, "build/CMakeCache.txt": "", ".git/HEAD": ""})
    monkeypatch.setenv("PATH", str(tmp_path))
    assert files_of(resolve(Source(path=tree))) == FILES
    assert "git is not installed" in reason_for(upstream.at())


def test_a_folder_that_is_no_source_is_named(tmp_path):
    assert reason_for(Source(path=tmp_path / "typo")) == f"{tmp_path}/typo is no folder"
    assert "holds no CMakeLists.txt" in reason_for(Source(path=tmp_path))


def test_checking_out_touches_only_what_changed(tmp_path, files_of):
    tree = write_tree(tmp_path / "tree")
    files_of(resolve(Source(path=tree)))
    os.utime(tmp_path / "work/tools/main.c", (1000, 1000))
    shutil.rmtree(tree / "tools/completion")
    write_tree(tree, {"tools/completion": "a file now"})
    assert files_of(resolve(Source(path=tree))) == read_tree(tree)
    assert (tmp_path / "work/tools/main.c").stat().st_mtime == 1000


def packed(kind, files):
    content = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, text in files.items():
                archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)
        return content.getvalue()
    with tarfile.open(fileobj=content, mode=f"w:{kind}") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return content.getvalue()


def under(top):
    return {f"{top}{name}": text for name, text in FILES.items()}


@pytest.fixture
def archive_of(tmp_path):
    def written(content, **fields):
        (tmp_path / "source.bin").write_bytes(content)
        return Source(archive=str(tmp_path / "source.bin"), **fields)

    return written


@pytest.mark.parametrize(
    ("kind", "files"),
    [
        ("", under("./")),
        ("gz", under("llama.cpp-b1234/")),
        ("xz", {"sdist/CMakeLists.txt": "the wrapper's", **under("sdist/vendor/llama.cpp/")}),
        ("bz2", {**FILES, "src/._llama.c": "from macOS"}),
        ("zip", {**under("llama.cpp/"), "__MACOSX/llama.cpp/._CMakeLists.txt": ""}),
        ("zip", {name.replace("/", "\\"): text for name, text in under("from windows/").items()}),
    ],
)
def test_an_archive_is_the_same_revision_as_its_tree(tmp_path, archive_of, files_of, kind, files):
    revision = resolve(archive_of(packed(kind, files)))
    assert files_of(revision) == FILES
    assert revision.commit == resolve(Source(path=write_tree(tmp_path / "tree"))).commit


def test_a_link_is_followed_inside_the_archive_only(tmp_path, archive_of, files_of):
    tree = write_tree(tmp_path / "tree")
    (tree / "inside.c").symlink_to("src/llama.c")
    (tree / "outside").symlink_to(write_tree(tmp_path, {"private": "text"}) / "private")
    made = shutil.make_archive(str(tmp_path / "links"), "tar", tree)
    assert files_of(resolve(Source(archive=made))) == {**FILES, "inside.c": FILES["src/llama.c"]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "cannot be read as a tar or zip"),
        (b"<html>Not Found</html>", "cannot be read as a tar or zip"),
        (packed("gz", FILES)[:-6], "cannot be read as a tar or zip"),
        (packed("", {"CMakeLists.txt": "x", "b": "y"})[:1024], "cut short"),
        (packed("zip", {"README": ""}), "holds no CMakeLists.txt"),
        (packed("gz", {**FILES, "../up": ""}), "../up lies outside the archive"),
        (packed("zip", {**FILES, "/up": ""}), "/up lies outside the archive"),
    ],
    ids=["empty", "web page", "cut gzip", "cut tar", "no source", "parent path", "absolute path"],
)
def test_a_bad_archive_is_named_with_its_fault(archive_of, content, cause):
    reason = reason_for(archive_of(content))
    assert "source.bin" in reason
    assert cause in reason


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(st.sampled_from(["gz", "xz", "bz2"]), st.floats(0, 0.999), st.integers(1, 255))
def test_a_damaged_archive_is_refused_or_read_right(archive_of, files_of, kind, where, flipped):
    content = bytearray(packed(kind, FILES))
    content[int(where * len(content))] ^= flipped
    try:
        revision = resolve(archive_of(content))
    except JobFailed as failure:
        assert "source.bin" in failure.reason
    else:
        assert files_of(revision) == FILES


@pytest.mark.parametrize("kind", ["gz", "zip"])
def test_an_archive_past_the_limit_is_refused(archive_of, monkeypatch, kind):
    monkeypatch.setattr(source_files, "SOURCE_LIMIT_MIB", 1)
    assert "may hold 1 MiB" in reason_for(archive_of(packed(kind, {**FILES, "large": "0" * 2**21})))


def test_a_wrong_checksum_and_a_missing_file(archive_of, tmp_path):
    assert "has SHA-256" in reason_for(archive_of(packed("gz", FILES), sha256="0" * 64))
    assert "gone.tar: No such file" in reason_for(Source(archive=str(tmp_path / "gone.tar")))


ARCHIVE = packed("gz", FILES)


@pytest.fixture
def server(monkeypatch):
    """Gives /llama.tgz to the user `me` with the password `hunter@2`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            allowed = self.headers["Authorization"] == f"Basic {base64.b64encode(b'me:hunter@2').decode()}"
            self.send_response(200 if allowed and self.path == "/llama.tgz" else 403)
            self.end_headers()
            self.wfile.write(ARCHIVE if allowed else b"")
            self.server.requests += 1

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        running.requests, running.address = 0, f"127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield running
        running.shutdown()


def test_a_download_logs_in_and_with_a_checksum_happens_once(server, files_of, caplog):
    caplog.set_level(logging.INFO)
    url = f"http://me:hunter%402@{server.address}/llama.tgz"
    source = Source(archive=url, sha256=hashlib.sha256(ARCHIVE).hexdigest().upper())
    assert resolve(source) == resolve(source)
    assert files_of(resolve(source)) == FILES
    assert server.requests == 1
    assert f"Downloading http://{server.address}/llama.tgz" in caplog.text


@pytest.mark.parametrize("key", ["git", "archive"])
@pytest.mark.parametrize("url", ["me:hunter2@{}/x", "hunter2@{}/x", "{}/x?private_token=hunter2"])
def test_a_password_stays_out_of_messages_and_the_state_folder(server, home, caplog, key, url):
    caplog.set_level(logging.DEBUG)
    reason = reason_for(Source(**{key: "http://" + url.format(server.address)}))
    assert "403" in reason
    assert "hunter" not in reason + caplog.text + "".join(read_tree(home).values())


@given(st.text("ab1:@/%", min_size=1).filter(lambda text: text[0] != "1"))
def test_any_password_is_taken_out(password):
    assert without_password(f"see 'https://me:{password}@host:8443/a.git'") == "see 'https://host:8443/a.git'"


def test_a_url_without_a_password_is_left_alone():
    for url in ("https://host:8443/a@b.git", "git@host:a/b.git", "https://host/a.tar?ref=b1234"):
        assert without_password(url) == url


def test_a_pull_request_has_no_commit_before_its_last_rebase(tmp_path):
    def committed(day):
        moment = march(day).isoformat()
        variables = os.environ | {"GIT_COMMITTER_DATE": moment, "GIT_AUTHOR_DATE": moment}
        who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        subprocess.run(
            ["git", *who, "commit", "-qm", f"day {day}", "--allow-empty"], cwd=tmp_path, env=variables
        )

    git(tmp_path, "init", "--quiet", "--initial-branch", "master")
    committed(1)
    git(tmp_path, "checkout", "--quiet", "--detach")
    for day in (5, 7):
        committed(day)
    git(tmp_path, "update-ref", "refs/pull/7/head", "HEAD")
    git(tmp_path, "checkout", "--quiet", "master")
    source = Source(git=tmp_path.as_uri(), ref="refs/pull/7/head")
    assert [resolve(source, march(day)).subject for day in (6, 8)] == ["day 5", "day 7"]
    assert "rebased or opened later" in reason_for(source, march(3))
