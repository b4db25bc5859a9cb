"""Reads the logits that llama-perplexity records, and measures how far two passes over a text are apart.

Its file is `_logits_`, three 32-bit counts, the tokens, and then a row for each token of the text's second half:
a scale and an offset as floats, and a 16-bit code of the log probability of each word of the vocabulary.
"""

import math
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_HEADER = struct.Struct("<8s3i")
# A digest keeps this many of each row's likeliest words, and the rest as one: 2 MB in place of up to 127.
KEPT_WORDS = 1024
_TINY = 1e-12


class IncompleteLogits(Exception):
    """llama-perplexity exits 0 after most of its failures, and leaves a file that is absent or cut short."""


@dataclass(frozen=True)
class Digest:
    """What is kept of one pass, to compare later ones with."""

    tokens: NDArray[np.int32]
    words: NDArray[np.int32]  # each row's likeliest, the likeliest first
    log_probs: NDArray[np.float32]  # theirs
    rest: NDArray[np.float64]  # the probability of all the others
    perplexity: float


@dataclass(frozen=True)
class Divergence:
    kl: float  # the mean over the rows, in nats
    same_top_pct: float


@dataclass(frozen=True)
class Skill:
    """How a pass does beside a guesser who knows how common each token is in the text, and reads none of it."""

    right: float  # the chance that a token drawn from it is the text's next
    guessed_right: float
    guessed_perplexity: float


class Logits:
    """One pass over one chunk. The rows stay on disk."""

    def __init__(self, path: Path) -> None:
        size = path.stat().st_size if path.exists() else 0
        if size < _HEADER.size:
            raise IncompleteLogits("it recorded no logits")
        magic, context, self.vocabulary, chunks = _HEADER.unpack(
            np.fromfile(path, np.uint8, _HEADER.size).tobytes()
        )
        if magic != b"_logits_" or chunks != 1 or context < 4 or self.vocabulary < 1:
            raise IncompleteLogits("its logits are in a format that gpubench does not know")
        row = np.dtype([("scale", "<f4"), ("offset", "<f4"), ("codes", "<u2", -(-self.vocabulary // 2) * 2)])
        start, count = _HEADER.size + 4 * context, context - 1 - context // 2
        if size != (whole := start + count * row.itemsize):
            raise IncompleteLogits(f"it recorded {size:,} bytes of logits, not {whole:,}")
        self.tokens: NDArray[np.int32] = np.fromfile(path, "<i4", context, offset=_HEADER.size)
        self._rows = np.memmap(path, row, "r", start, count)
        self._next_tokens = self.tokens[context // 2 + 1 :]
        if not ((self._next_tokens >= 0) & (self._next_tokens < self.vocabulary)).all():
            raise IncompleteLogits("its logits name tokens that are not in the vocabulary")

    @property
    def rows_not_finite(self) -> int:
        """One NaN or infinite logit spoils its row's scale or offset."""
        return int((~(np.isfinite(self._rows["scale"]) & np.isfinite(self._rows["offset"]))).sum())

    @property
    def perplexity(self) -> float:
        return math.exp(-float(self._log_probs(self._next_tokens[:, None].astype(np.int32)).mean()))

    def skill(self) -> Skill:
        words, counts = np.unique(self._next_tokens, return_counts=True)
        shares = counts / counts.sum()
        right = np.exp(self._log_probs(self._next_tokens[:, None])).mean()
        # A pass that says "the" everywhere is right more often than that guesser, but no more than at any other place.
        anywhere = np.mean(
            [np.exp(r["codes"][words] * r["scale"] + r["offset"]) @ shares for r in self._rows]
        )
        guessed = max(shares @ shares, anywhere)
        return Skill(float(right), float(guessed), math.exp(-float(shares @ np.log(shares))))

    def _log_probs(self, words: NDArray[np.int32]) -> NDArray[np.float32]:
        codes = np.take_along_axis(self._rows["codes"], words, axis=1)
        return np.asarray(codes * self._rows["scale"][:, None] + self._rows["offset"][:, None], np.float32)

    def _rest(self, words: NDArray[np.int32]) -> NDArray[np.float64]:
        rest = np.empty(len(words))
        for index, row in enumerate(self._rows):
            codes = row["codes"][: self.vocabulary].copy()
            codes[words[index]] = 0
            # Code 0 stands for anything 16 or more below the top, and a large vocabulary's would add up to 3%.
            rest[index] = np.exp(codes[codes > 0] * row["scale"] + row["offset"]).sum(dtype=np.float64)
        return rest

    def digest(self) -> Digest:
        kept = min(KEPT_WORDS, self.vocabulary)
        words = np.empty((len(self._rows), kept), np.int32)
        for index, row in enumerate(self._rows):
            unlikeliness = ~row["codes"][: self.vocabulary]
            likeliest = np.sort(np.argpartition(unlikeliness, kept - 1)[:kept])
            words[index] = likeliest[np.argsort(unlikeliness[likeliest], kind="stable")]
        return Digest(self.tokens, words, self._log_probs(words), self._rest(words), self.perplexity)

    def divergence_from(self, reference: Digest) -> Divergence | None:
        """Returns KL(reference || this), a little low as the rarest words count as one. None if the tokens differ."""
        if not np.array_equal(self.tokens, reference.tokens) or reference.words.max() >= self.vocabulary:
            return None
        p, q = (
            np.column_stack([np.exp(log_probs, dtype=np.float64), np.maximum(rest, _TINY)])
            for log_probs, rest in (
                (reference.log_probs, reference.rest),
                (self._log_probs(reference.words), self._rest(reference.words)),
            )
        )
        # With `q - p` no term is negative, though rounding to 16 bits leaves neither summing to exactly 1.
        kl = float((p * np.log(p / q) + q - p).sum(axis=1).mean())
        tops = self._rows["codes"][:, : self.vocabulary].argmax(axis=1)
        return Divergence(max(kl, 0.0), 100 * float((tops == reference.words[:, 0]).mean()))
