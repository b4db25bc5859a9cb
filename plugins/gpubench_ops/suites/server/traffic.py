"""The requests that a server is measured with, and the samples that they give."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from gpubench_ops.errors import InputError
from gpubench_ops.runner.server_client import Reply
from gpubench_ops.runner.server_session import Session

TURN_TOKENS = 64  # what a second turn adds to the first
_SHORT_ANSWER = 8
_STRIDE = (
    61  # between the starts of two prompts: no two are alike, or a draft would come from an earlier answer
)
_GREEDY_PROMPT, _GREEDY_ANSWER = 48, 32
# Garbage soon repeats itself, and is then plausible, so early tokens tell most.
_JUDGED = (1, 2, 3, 5, 8, 13, 21, 31)
# A greedy token is the likeliest, or nearly so after another kernel's rounding. Two that are not prove a fault.
_PLAUSIBLE_RANKS, IMPLAUSIBLE_AT_MOST = 10, 1


@dataclass(frozen=True)
class Load:
    """Requests of one size, some at a time."""

    replies: Sequence[Reply]
    seconds: float
    joules: float | None

    @property
    def generated(self) -> int:
        return sum(reply.generated for reply in self.replies)


def percentile(values: Sequence[float], percent: int) -> float:
    """Interpolates linearly, as NumPy and so vLLM do."""
    return (
        statistics.quantiles(values, n=100, method="inclusive")[percent - 1] if len(values) > 1 else values[0]
    )


def request_sizes(prompt: int, answer: int, loaded: int, slots: int, first_turns: Sequence[int]) -> list[int]:
    """Returns the most tokens of each request that Traffic sends, with `loaded` of them under load."""
    return [
        *[prompt + _SHORT_ANSWER + 2 * slots] * (1 + 2 * slots),
        *[prompt + answer] * loaded,
        *[_GREEDY_PROMPT + 2 * _GREEDY_ANSWER] * (2 * (1 + len(_JUDGED)) + slots),
        *[size + TURN_TOKENS + _SHORT_ANSWER for size in first_turns] * 2,
    ]


class Traffic:
    def __init__(self, session: Session, text: str) -> None:
        self._session, self._client = session, session.client
        self._start, self._tokens = session.ask(
            [
                partial(self._client.tokenize, "", at_start=True),
                partial(self._client.tokenize, text, at_start=False),
            ]
        )
        if len(self._tokens) < 2 * _STRIDE:
            raise InputError(f"the text has only {len(self._tokens)} tokens; it needs {2 * _STRIDE}")

    def _text(self, start: int, count: int) -> list[int]:
        return [self._tokens[at % len(self._tokens)] for at in range(start, start + count)]

    def _prompt(self, number: int, size: int) -> list[int]:
        return [*self._start, *self._text(number * _STRIDE, size)][:size]

    def warm_up(self, prompt: int, at_once: int) -> None:
        """Compiles the shaders of each batch size, and makes the backend take its scratch memory."""
        self._session.ask([partial(self._client.stream, self._prompt(-1, prompt), _SHORT_ANSWER)])
        others = (self._prompt(-2 - n, prompt) for n in range(2 * at_once))
        # Answers of different lengths leave each number of them running for a while. The later prompts then share
        # their batches with answers, as under load, and those odd sizes have shaders of their own.
        self._session.ask(
            [
                partial(self._client.stream, other, _SHORT_ANSWER + 2 * (n % at_once))
                for n, other in enumerate(others)
            ],
            at_once,
        )

    def load(self, prompt: int, answer: int, at_once: int, count: int) -> Load:
        prompts = [self._prompt(count * at_once + n, prompt) for n in range(count)]
        before, started = self._session.server.spent_j(), time.perf_counter()
        replies = self._session.ask([partial(self._client.stream, one, answer) for one in prompts], at_once)
        seconds, after = time.perf_counter() - started, self._session.server.spent_j()
        return Load(replies, seconds, None if before is None or after is None else after - before or None)

    def cache_reuse_pct(self, first_size: int) -> float:
        """Returns the share of a second turn's prompt that the server did not process again.

        A chat template drops the reasoning from an answer, so a second turn extends the first prompt and not what
        was generated. A recurrent model can go back that far only from a checkpoint.
        """
        first = self._prompt(first_size, first_size)
        second = [*first, *self._text(first_size * _STRIDE - TURN_TOKENS, TURN_TOKENS)]
        turns = [partial(self._client.stream, turn, _SHORT_ANSWER, cached=True) for turn in (first, second)]
        reply = self._session.ask(turns)[-1]
        return 100 * (1 - reply.processed / reply.prompt_tokens)

    def plausible(self, beside: int) -> list[bool]:
        """Says of some tokens of a greedy answer whether the server, reading it back alone, finds them likely.

        Two right answers may differ, since a batch rounds otherwise, so they cannot just be compared.
        """
        prompt = self._prompt(0, _GREEDY_PROMPT)
        # The others answer for longer, so that it is never alone.
        others = [
            partial(self._client.generate, self._prompt(n + 1, _GREEDY_PROMPT), 2 * _GREEDY_ANSWER)
            for n in range(beside)
        ]
        answer = self._session.ask(
            [*others, partial(self._client.generate, prompt, _GREEDY_ANSWER)], beside + 1
        )[-1]
        judged = [at for at in _JUDGED if at < len(answer)]
        ranked = self._session.ask(
            [partial(self._client.likeliest, [*prompt, *answer[:at]], _PLAUSIBLE_RANKS) for at in judged]
        )
        return [answer[at] in likeliest for at, likeliest in zip(judged, ranked, strict=True) if likeliest]
