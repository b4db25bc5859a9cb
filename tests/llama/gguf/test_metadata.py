import contextlib

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.errors import InputError
from gpubench_ops.llama.gguf.metadata import read_metadata
from gpubench_ops.llama.gguf.synthetic_model import write_gdn_model
from tests.llama.gguf_models import write_gguf, write_model


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("gguf") / "m.gguf", "llama", {"block_count": 2, "list": [1, 2]})


def test_agrees_with_the_reference_reader(tmp_path):
    path = write_model("gdn", tmp_path)
    facts, reference = read_metadata(path), gguf.GGUFReader(path)
    assert (facts.architecture, facts.has_gdn, facts.vocabulary_size) == ("qwen35", True, 512)
    assert [(t.name, t.size_bytes) for t in facts.tensors] == [
        (t.name, -(-t.n_bytes // 32) * 32) for t in reference.tensors
    ]
    for key, value in facts.metadata.items():
        assert (list(value) if isinstance(value, tuple) else value) == reference.fields[key].contents()


def test_shards_read_as_one_model(tmp_path):
    whole, split = (read_metadata(write_model(kind, tmp_path)) for kind in ("grouped", "shards"))
    assert (split.tensors, split.has_gdn) == (whole.tensors, False)
    with pytest.raises(InputError, match="is one of 3 shards"):
        read_metadata(split.path.rename(tmp_path / "renamed.gguf"))


def test_a_large_vocabulary_is_counted_but_not_kept(tmp_path):
    keys = {"tokenizer.ggml.tokens": [f"t{index}" for index in range(5000)], "block_count": 7}
    facts = read_metadata(write_gguf(tmp_path / "m.gguf", "llama", keys))
    assert (facts.vocabulary_size, facts.integer("block_count")) == (5000, 7)
    assert not isinstance(facts.metadata["tokenizer.ggml.tokens"], tuple)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"<html>", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"GGUF\0\0\0\3", "big-endian"),
        (b"GGUF\3\0\0\0" + b"\xff" * 16, "past the limit"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, words):
    (tmp_path / "bad.gguf").write_bytes(content)
    with pytest.raises(InputError, match=rf"bad\.gguf: .*{words}"):
        read_metadata(tmp_path / "bad.gguf")


def test_a_file_cut_anywhere_is_refused(small, tmp_path):
    content = small.read_bytes()
    for cut in range(4, len(content), 7):
        (tmp_path / "cut.gguf").write_bytes(content[:cut])
        with pytest.raises(InputError, match="cut short"):
            read_metadata(tmp_path / "cut.gguf")


@given(where=st.integers(0, 220), damage=st.binary(min_size=1, max_size=4))
def test_damage_gives_an_input_error_or_no_more_than_the_file_holds(small, where, damage):
    content = small.read_bytes()
    path = small.with_name("damaged.gguf")
    path.write_bytes(content[:where] + damage + content[where + len(damage) :])
    with contextlib.suppress(InputError):
        assert sum(tensor.size_bytes for tensor in read_metadata(path).tensors) <= len(content)


def test_the_generated_model_is_the_same_every_time(tmp_path):
    for name in "ab":
        write_gdn_model("tiny", tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    with pytest.raises(InputError, match="choose from tiny"):
        write_gdn_model("huge", tmp_path / "c")


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(self):
        raise OSError("No space left on device")

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensors_to_file", full_disk)
    (tmp_path / "m.gguf").write_text("old")
    with pytest.raises(OSError, match="No space"):
        write_gdn_model("tiny", tmp_path / "m.gguf")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
