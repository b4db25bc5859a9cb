"""A Gated Delta Net model with random weights: real work for llama.cpp, with nothing to download."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gpubench_ops.errors import InputError
from gpubench_ops.home import draft_of

if TYPE_CHECKING:
    from gguf import GGUFWriter

_VOCABULARY = 512
_FIRST_BYTE = 3  # after the unknown, start and end tokens
_ATTENTION_INTERVAL = 4
_CONV_KERNEL = 4


@dataclass(frozen=True)
class ModelShape:
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    state_size: int
    key_heads: int
    value_heads: int


# The larger two have the layers of Qwen3.5's models of those sizes, with a small vocabulary.
SHAPES = {
    "tiny": ModelShape(4, 256, 512, 4, 2, 64, 64, 4, 4),
    "0.8b": ModelShape(24, 1024, 3584, 8, 2, 256, 128, 16, 16),
    "4b": ModelShape(32, 2560, 9216, 16, 4, 256, 128, 16, 32),
}


def write_gdn_model(shape: str, path: Path | str) -> None:
    """Writes the same bytes every time. The file appears whole or not at all."""
    from gguf import GGUFWriter

    if shape not in SHAPES:
        raise InputError(f"no model shape {shape!r}; choose from {', '.join(SHAPES)}")
    with draft_of(Path(path)) as draft, closing(GGUFWriter(draft, "qwen35")) as writer:
        writer.add_name(f"synthetic-gdn-{shape}")
        _add_dimensions(writer, SHAPES[shape])
        add_byte_vocabulary(writer)
        _add_weights(writer, SHAPES[shape])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _add_dimensions(writer: "GGUFWriter", shape: ModelShape) -> None:
    writer.add_file_type(1)  # F16
    writer.add_block_count(shape.layers)
    writer.add_context_length(32768)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_dimension_count(shape.head_size // 4)
    writer.add_rope_freq_base(1e7)
    sections = [shape.head_size // 16, shape.head_size // 32, shape.head_size // 32, 0]
    writer.add_array("qwen35.rope.dimension_sections", sections)
    writer.add_ssm_conv_kernel(_CONV_KERNEL)
    writer.add_ssm_inner_size(shape.state_size * shape.value_heads)
    writer.add_ssm_state_size(shape.state_size)
    writer.add_ssm_time_step_rank(shape.value_heads)
    writer.add_ssm_group_count(shape.key_heads)
    writer.add_uint32("qwen35.full_attention_interval", _ATTENTION_INTERVAL)


def add_byte_vocabulary(writer: "GGUFWriter", size: int = _VOCABULARY) -> None:
    """A token for each byte, so that any prompt can be tokenized."""
    from gguf import TokenType

    tokens = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
    tokens |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    tokens |= {f"t{index}": TokenType.NORMAL for index in range(len(tokens), size)}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types([int(kind) for kind in tokens.values()])
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_unk_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)


def _add_weights(writer: "GGUFWriter", shape: ModelShape) -> None:
    import numpy as np

    tensors = dict(_tensor_shapes(shape))
    # Every matrix is a view of one pool, so writing a large model takes little memory.
    largest = max(map(math.prod, tensors.values()))
    pool = (np.random.default_rng(0).standard_normal(largest, np.float32) * 0.02).astype(np.float16)
    for name, size in tensors.items():
        if len(size) == 1:
            value = -1.0 if name.endswith("ssm_a") else 0.1 if name.endswith("bias") else 1.0
            writer.add_tensor(name, np.full(size, value, np.float32))
        else:
            matrix = pool[: math.prod(size)].reshape(size)
            if name == "token_embd.weight":
                # Also the output layer. Some servers refuse to answer with half a UTF-8 character, so none is likely.
                matrix = matrix.copy()
                matrix[_FIRST_BYTE + 0x80 : _FIRST_BYTE + 0x100] = 0
            writer.add_tensor(name, matrix.astype(np.float32) if "conv1d" in name else matrix)


def _tensor_shapes(shape: ModelShape) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, queries, keys = shape.width, shape.head_size * shape.heads, shape.head_size * shape.kv_heads
    inner = shape.state_size * shape.value_heads
    channels = 2 * shape.state_size * shape.key_heads + inner
    every_layer = {
        "attn_norm.weight": (width,),
        "post_attention_norm.weight": (width,),
        "ffn_gate.weight": (shape.feed_forward, width),
        "ffn_up.weight": (shape.feed_forward, width),
        "ffn_down.weight": (width, shape.feed_forward),
    }
    attention = {
        "attn_q.weight": (2 * queries, width),
        "attn_k.weight": (keys, width),
        "attn_v.weight": (keys, width),
        "attn_output.weight": (width, queries),
        "attn_q_norm.weight": (shape.head_size,),
        "attn_k_norm.weight": (shape.head_size,),
    }
    delta_net = {
        "attn_qkv.weight": (channels, width),
        "attn_gate.weight": (inner, width),
        "ssm_conv1d.weight": (channels, _CONV_KERNEL),
        "ssm_dt.bias": (shape.value_heads,),
        "ssm_a": (shape.value_heads,),
        "ssm_norm.weight": (shape.state_size,),
        "ssm_beta.weight": (shape.value_heads, width),
        "ssm_alpha.weight": (shape.value_heads, width),
        "ssm_out.weight": (width, inner),
    }
    yield "token_embd.weight", (_VOCABULARY, width)
    yield "output_norm.weight", (width,)
    for layer in range(shape.layers):
        mixer = delta_net if (layer + 1) % _ATTENTION_INTERVAL else attention
        for name, size in (every_layer | mixer).items():
            yield f"blk.{layer}.{name}", size
