"""The widths of a model's graph, on which its compute buffer depends."""

from gpubench_ops.llama.gguf.metadata import GgufFacts
from gpubench_ops.llama.memory import architectures
from gpubench_ops.llama.memory.caches import conv_channels
from gpubench_ops.records import Record


class Graph(Record):
    """Numbers of floats for each token, but for `heads` and `matrix`."""

    widest: int  # all that is alive at a layer's widest moment
    vocabulary: int
    width: int = 0
    heads: int = 0
    matrix: int = 0  # the values of a layer's largest dense matrix
    has_experts: bool = False
    indexer_scores: float = 0  # for each cached token as well, where sparse attention's indexer is not fused


def graph_of(facts: GgufFacts, layers: int) -> Graph:
    def most(key: str) -> int:
        return max(facts.per_layer(key, layers, 0))

    name, width, heads = facts.architecture, facts.integer("embedding_length"), most("attention.head_count")
    used, feed = (
        most("expert_used_count"),
        max(most("feed_forward_length"), most("expert_shared_feed_forward_length")),
    )
    routed = used * (most("expert_feed_forward_length") or feed)
    queries = heads * facts.integer("attention.key_length", width // (heads or 1))
    inner = facts.integer("ssm.inner_size", 0) or heads * facts.integer("kda.head_dim", 0)
    channels = 3 * inner if name in architectures.DELTA_ATTENTION else conv_channels(facts)
    moments = (
        3 * max(feed, routed),  # the gate, the up projection and their product
        routed + 2 * used * width,  # each expert's output, before and after it is weighted
        4 * queries,  # queries and their gate, the rotated queries, and the result
        3 * channels + 2 * inner,  # a recurrent layer's projection, convolution and output
    )
    # Beside those live the residual stream, its norm, the graph's input, and Gemma's inputs for each layer.
    lasting = 4 * width + 3 * layers * facts.integer("embedding_length_per_layer_input", 0)
    is_indexed = name in architectures.INDEXED or name == "deepseek4"
    # The scores, and their transposed copy.
    scores = 2 * facts.integer("attention.indexer.head_count", heads) * is_indexed
    return Graph(
        widest=max(moments) + lasting,
        vocabulary=facts.vocabulary_size,
        width=width,
        heads=heads,
        matrix=width * max(feed, channels + inner, min(2 * queries, 4 * width)),
        has_experts=used > 0,
        indexer_scores=scores / 4 if name == "deepseek4" else scores,  # it scores one key for four tokens
    )
