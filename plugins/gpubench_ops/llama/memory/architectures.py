"""Which layers of each architecture keep what between tokens. llama.cpp decides this in code, not in GGUF."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SlidingWindow:
    """All but one in every `period` layers see only recent tokens, unless the file lists the layers."""

    period: int | None
    full_layer_first: bool = False
    default_size: int = 0
    fixed_size: int | None = None
    only_with_layers: int | None = None


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Every layer caches every token. phi3 declares a window, which llama.cpp ignores.
FULL_ATTENTION = _names("""
    apertus arcee arctic baichuan bailingmoe bailingmoe2 bitnet bloom chatglm codeshell command-r dbrx deci
    deepseek deepseek2 dots1 ernie4_5 ernie4_5-moe exaone falcon gemma glm4 glm4moe gpt2 gptneox granite
    granitemoe grok grovemoe hunyuan-dense hunyuan-moe hy_v3 internlm2 jais jais2 llama maincoder minicpm
    minicpm3 minimax-m2 mistral3 mistral4 mpt nemotron olmo olmoe openelm orion phi2 phi3 phimoe plamo plm
    qwen qwen2 qwen2moe qwen2vl qwen3 qwen3moe qwen3vl qwen3vlmoe refact seed_oss smollm3 stablelm starcoder
    starcoder2 xverse chameleon cogvlm deepseek2-ocr graniteswitch hrm_text hunyuan_vl nanbeige paddleocr
    pangu-embedded talkie deepseek32 glm-dsa hy_v4 minimax-m3
""")

SLIDING_WINDOW = {
    "afmoe": SlidingWindow(4),
    "cohere2": SlidingWindow(4),
    "cohere2moe": SlidingWindow(4, full_layer_first=True),
    "dots3note": SlidingWindow(None),
    "exaone-moe": SlidingWindow(4),
    "exaone4": SlidingWindow(4, default_size=4096, only_with_layers=64),
    "gemma2": SlidingWindow(2, default_size=4096),
    "gemma3": SlidingWindow(6),
    "gemma3n": SlidingWindow(5),
    "gemma4": SlidingWindow(None),
    "gpt-oss": SlidingWindow(2),
    "granite_swa": SlidingWindow(None),
    "laguna": SlidingWindow(4, full_layer_first=True),
    "llama4": SlidingWindow(4, default_size=8192, fixed_size=8192),
    "maple": SlidingWindow(None),
    "mellum": SlidingWindow(4),
    "mimo2": SlidingWindow(None),
    "muse-glimmer": SlidingWindow(4),
    "olmo2": SlidingWindow(4),
    "plamo3": SlidingWindow(8),
    "smallthinker": SlidingWindow(4, full_layer_first=True, fixed_size=4096),
    "spark2_5": SlidingWindow(None),
    "step35": SlidingWindow(None),
}

RWKV = _names("arwkv7 rwkv6 rwkv6qwen2 rwkv7")
ALL_RECURRENT = _names("mamba mamba2") | RWKV
# With the interval that holds unless the file states one.
ATTENTION_AT_INTERVALS = {"qwen3next": 4, "qwen35": 4, "qwen35moe": 4, "qwen4exp": 4, "minimax-01": 8}
DELTA_ATTENTION = _names("bailingmoe3 glm5-next kimi-k3 kimi-linear")  # Kimi's KDA
RECURRENT_WITHOUT_KV_HEADS = _names("granitehybrid jamba lfm2 lfm2moe plamo2") | DELTA_ATTENTION
# A layer is attention, or recurrent, or only a feed-forward block.
ONE_BLOCK_A_LAYER = _names("nemotron_h nemotron_h_moe")
BOTH_IN_EVERY_LAYER = _names("falcon-h1")
# With `key_length_mla` in the file, these cache one compressed key and no values.
LATENT_ATTENTION = _names("deepseek2 deepseek32 dots3note glm-dsa hy_v4 mistral4") | DELTA_ATTENTION
# Sparse attention keeps a second, small key for each token, by which it chooses those to attend to.
INDEXED = _names("deepseek32 dots3note glm-dsa glm5-next hy_v4 minimax-m3 qwen4exp")

# Their caches are known, but not the size of their graphs.
GRAPH_UNKNOWN = INDEXED | RWKV | _names("cogvlm deepseek4 gemma3n graniteswitch kimi-k3 minimax-01")
WITHOUT_FLASH_ATTENTION = _names("grok")
# These keep a copy of their recurrent state for each drafted token, to go back to.
ROLLS_BACK = _names("""
    bailingmoe3 deepseek4 glm5-next kimi-k3 lfm2 lfm2moe nemotron_h nemotron_h_moe qwen35 qwen35moe qwen4exp
""")

UNDERSTOOD = FULL_ATTENTION.union(
    SLIDING_WINDOW,
    ALL_RECURRENT,
    ATTENTION_AT_INTERVALS,
    RECURRENT_WITHOUT_KV_HEADS,
    ONE_BLOCK_A_LAYER,
    BOTH_IN_EVERY_LAYER,
    ["deepseek4"],
)
