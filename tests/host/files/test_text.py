import gzip

import pytest

from gpubench_ops.errors import InputError
from gpubench_ops.host.files import read_text

TEXT = "pp512 | 1261.90 ± 3.1\ncafé\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings_and_line_endings_read_alike(tmp_path, encoding, newline):
    (tmp_path / "a").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(tmp_path / "a") == TEXT


def test_one_broken_character_leaves_the_rest_of_a_utf8_log_alone(tmp_path):
    (tmp_path / "a").write_bytes(b"\xe2\x96\n" + TEXT.encode())
    assert read_text(tmp_path / "a").endswith(TEXT)


def test_what_cannot_be_read_is_named(tmp_path):
    (tmp_path / "packed").write_bytes(gzip.compress(b"text"))
    (tmp_path / "model").write_bytes(b"GGUF\x03\0\0\0" + bytes(100))
    with (tmp_path / "large").open("wb") as large:
        large.truncate(2**30)
    causes = {"packed": "gzip", "model": "not a text", "large": "limit of 64 MiB", "gone": "No such file"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            read_text(tmp_path / name)
