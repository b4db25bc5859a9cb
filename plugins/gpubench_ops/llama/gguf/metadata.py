"""What a model's GGUF headers say about it."""

import math
from dataclasses import dataclass
from pathlib import Path

from gpubench_ops.errors import InputError
from gpubench_ops.llama.gguf.header import Header, SkippedArray, Tensor, Value, cut_short, read_header
from gpubench_ops.llama.gguf.model_files import shards

GDN_ARCHITECTURES = frozenset({"qwen3next", "qwen35", "qwen35moe"})


@dataclass(frozen=True)
class GgufFacts:
    """A model's metadata, and the tensors of all its shards. The methods' keys leave out the architecture's
    prefix.
    """

    path: Path
    architecture: str
    metadata: dict[str, Value]
    tensors: tuple[Tensor, ...]

    @property
    def has_gdn(self) -> bool:
        """Whether the model has Gated Delta Net layers: by its architecture, or by gates that only those have."""
        gates = (".ssm_beta.weight", ".ssm_ba.weight")
        return self.architecture in GDN_ARCHITECTURES or any(t.name.endswith(gates) for t in self.tensors)

    @property
    def trained_context(self) -> int | None:
        return self.integer("context_length", 0) or None

    @property
    def vocabulary_size(self) -> int:
        tokens = self.metadata.get("tokenizer.ggml.tokens")
        if isinstance(tokens, SkippedArray):
            return tokens.length
        return len(tokens) if isinstance(tokens, tuple) else self.integer("vocab_size", 0)

    def get(self, key: str) -> Value | None:
        return self.metadata.get(f"{self.architecture}.{key}")

    def integer(self, key: str, default: int | None = None) -> int:
        value = self.get(key)
        return self._whole(key, default if value is None else value)

    def per_layer(self, key: str, layers: int, default: int | None = None) -> tuple[int, ...]:
        """A key that is one number for all layers, or a list with one for each."""
        value = self.get(key)
        if not isinstance(value, tuple):
            return (self.integer(key, default),) * layers
        if len(value) < layers:
            cause = f"{self.architecture}.{key} has {len(value)} values for {layers} layers"
            raise InputError.at(self.path, None, cause)
        return tuple(self._whole(key, item) for item in value[:layers])

    def _whole(self, key: str, value: Value | None) -> int:
        if isinstance(value, int) and value >= 0:
            return int(value)
        problem = "is missing" if value is None else "is not a whole number"
        raise InputError.at(self.path, None, f"{self.architecture}.{key} {problem}")


def read_metadata(path: Path | str) -> GgufFacts:
    """Reads only the headers, of all shards when given one of them."""
    files = shards(path)
    headers = [_whole_file(file) for file in files]
    metadata = headers[0].metadata
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str):
        raise InputError.at(files[0], None, "has no general.architecture, so it is not a model's first file")
    expected = metadata.get("split.count")
    if isinstance(expected, int) and expected > len(files):
        cause = f"is one of {expected} shards, which must be named like NAME-00001-of-{expected:05}.gguf"
        raise InputError.at(files[0], None, cause)
    return GgufFacts(files[0], architecture, metadata, tuple(t for h in headers for t in h.tensors))


def _whole_file(path: Path) -> Header:
    from gguf.constants import GGML_QUANT_SIZES  # brings numpy, which few callers need

    header = read_header(path)
    for tensor in header.tensors[-1:]:
        for ggml_type, (block, block_bytes) in GGML_QUANT_SIZES.items():
            needed = math.prod(tensor.shape) // block * block_bytes
            if ggml_type == tensor.ggml_type and tensor.size_bytes < needed:
                raise cut_short(path)
    return header
