import gzip

import pytest

from gpubench_ops.errors import InputError
from gpubench_ops.host.files import read_text
from gpubench_ops.llama.logs.bench_output import parse_bench

TEXT = "pp512 | 1261.90 ± 3.1\ncafé\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings_and_line_endings_read_alike(tmp_path, encoding, newline):
    (tmp_path / "a").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(tmp_path / "a") == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_accent_may_come_late_in_a_file(tmp_path, encoding):
    text = "a,1.5\n" * 200_000 + TEXT
    (tmp_path / "a").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a") == text


@pytest.mark.parametrize("text", ["", "\x1b[32m [ OK ]\n\x1b[0m" * 50, "started\n" * 50 + "\0" * 4096])
def test_an_empty_a_coloured_and_a_zero_padded_log_are_text(tmp_path, text):
    (tmp_path / "a").write_text(text)
    assert read_text(tmp_path / "a") == text


def test_a_utf8_log_that_ends_inside_a_character_keeps_its_text(tmp_path):
    (tmp_path / "a").write_bytes(TEXT.encode() + b"\xe2\x96")
    assert read_text(tmp_path / "a") == TEXT + "\ufffd"


def test_a_utf8_log_with_a_cut_character_inside_keeps_its_numbers(tmp_path):
    table = "| model | backend | test | t/s |\n| - | - | - | - |\n| m | CPU | pp512 | 1261.90 ± 3.10 |\n"
    (tmp_path / "a").write_bytes(b"\xe2\x96...\n" + table.encode())
    [row] = parse_bench(read_text(tmp_path / "a"))
    assert (row.test, row.mean, row.stddev) == ("pp512", 1261.9, 3.1)


def test_what_cannot_be_read_is_named(tmp_path):
    (tmp_path / "packed").write_bytes(gzip.compress(b"text"))
    (tmp_path / "model").write_bytes(b"GGUF\x03\0\0\0" + bytes(100))
    with (tmp_path / "large").open("wb") as large:
        large.truncate(2**30)
    causes = {"packed": "unpack", "model": "not a text", "large": "limit of 64 MiB", "gone": "No such file"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            read_text(tmp_path / name)
