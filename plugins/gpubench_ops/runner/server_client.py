"""A small streaming client for llama-server, with vLLM's definitions of latency."""

import http.client
import json
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from gpubench_ops.host.endpoint import Endpoint

_LONGEST_LINE = 2**24
_UNPARSED = re.compile("Failed to parse input|output that does not match the expected")
_GREEDY = {"temperature": 0, "top_k": 1, "seed": 1, "ignore_eos": True}
_BEYOND_ANY_LOGIT = 1000


class BadAnswer(Exception):
    """The server refused a request, or answered with less than it was asked for."""

    @property
    def blames_the_model(self) -> bool:
        """Whether it could not parse what the model said: half a character, or not its template's format."""
        return bool(_UNPARSED.search(str(self)))


class Unreachable(BadAnswer):
    """The connection could not be made, or ended before the answer did."""


class Refused(BadAnswer):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Loading(Refused):
    """It answers, but not yet for its model."""


@dataclass(frozen=True)
class Reply:
    """One streamed generation. `arrivals_s` has each chunk's time since the request was sent."""

    arrivals_s: tuple[float, ...]
    generated: int
    prompt_tokens: int
    processed: int  # those of the prompt that were not taken from the cache
    drafted: int = 0
    accepted: int = 0

    @property
    def ttft_ms(self) -> float:
        return 1000 * self.arrivals_s[0]

    @property
    def tpot_ms(self) -> float:
        """The time for each output token after the first."""
        return 1000 * (self.arrivals_s[-1] - self.arrivals_s[0]) / (self.generated - 1)

    @property
    def gaps_ms(self) -> list[float]:
        """Between the chunks that hold text. The last chunk only ends the stream."""
        return [1000 * (later - earlier) for earlier, later in pairwise(self.arrivals_s[:-1])]

    @property
    def streamed(self) -> bool:
        """The server holds back half a character, so a random model's answer may come all at the end."""
        return len(self.arrivals_s) > 1


class Client:
    def __init__(self, endpoint: Endpoint, key: str = "") -> None:
        self.endpoint = endpoint
        self._headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}

    @contextmanager
    def _response(self, path: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
        try:
            with closing(http.client.HTTPConnection("127.0.0.1")) as connection:
                connection.sock = self.endpoint.connect()
                content = None if body is None else json.dumps(body).encode()
                connection.request("POST" if content else "GET", path, content, self._headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        said = response.read(300).decode(errors="replace")
                        kind = Loading if response.status == 503 else Refused
                        raise kind(
                            f"it refused {path} with status {response.status}: {said}", response.status
                        )
                    yield response
        except (OSError, http.client.HTTPException) as error:
            raise Unreachable(f"the connection for {path} broke: {error!r}") from error
        except (ValueError, LookupError, TypeError) as error:
            raise BadAnswer(f"its answer to {path} is not llama-server's: {error!r}") from None

    def is_ready(self, alias: str) -> bool:
        """The alias tells our server from any other that has taken its port."""
        try:
            with self._response("/health"), self._response("/v1/models") as response:
                return alias.encode() in response.read(_LONGEST_LINE)
        except Loading:
            return False

    def tokenize(self, text: str, *, at_start: bool) -> list[int]:
        with self._response("/tokenize", {"content": text, "add_special": at_start}) as response:
            return list(map(int, json.load(response)["tokens"]))

    def whole_tokens(self, text: str) -> list[int]:
        """Returns those of a text's tokens that are whole characters. The server gives the others as bytes."""
        with self._response("/tokenize", {"content": text, "with_pieces": True}) as response:
            tokens = json.load(response)["tokens"]
            return sorted({int(token["id"]) for token in tokens if isinstance(token["piece"], str)})

    def stream(self, prompt: Sequence[int], count: int, *, cached: bool = False) -> Reply:
        body = {**_GREEDY, "prompt": prompt, "n_predict": count, "cache_prompt": cached, "stream": True}
        sent, arrivals = time.perf_counter(), []
        with self._response("/completion", body) as response:
            for now, event in _events(response):
                chunk = json.loads(event)
                arrivals.append(now - sent)
                if chunk.get("stop"):
                    timings = _whole(chunk, count)
                    drafts = (int(timings.get(name, 0)) for name in ("draft_n", "draft_n_accepted"))
                    return Reply(tuple(arrivals), count, len(prompt), int(timings["prompt_n"]), *drafts)
        raise Unreachable(f"the stream ended after {len(arrivals)} chunks, without its last one")

    def generate(self, prompt: Sequence[int], count: int) -> list[int]:
        """Returns the tokens of a greedy answer. A stream would leave out those that are half a character."""
        body = {**_GREEDY, "prompt": prompt, "n_predict": count, "cache_prompt": False, "return_tokens": True}
        with self._response("/completion", body) as response:
            answer = json.loads(response.read().decode(errors="replace"))
            _whole(answer, count)
            return list(map(int, answer.get("tokens", ())))

    def seconds(self, prompt: Sequence[int], count: int, among: Sequence[int]) -> tuple[float, float]:
        """Returns the server's own times: for the prompt and the first token, and for the other tokens."""
        body = {**_greedy_among(among), "prompt": prompt, "n_predict": count, "cache_prompt": False}
        with self._response("/completion", body) as response:
            timings = _whole(json.loads(response.read().decode(errors="replace")), count)
            if timings["prompt_n"] != len(prompt):
                raise BadAnswer(f"it processed {timings['prompt_n']} of the prompt's {len(prompt)} tokens")
            times = float(timings["prompt_ms"]) / 1000, float(timings["predicted_ms"]) / 1000
            if not (times[0] > 0 and (times[1] > 0 or count == 1)):
                raise BadAnswer("it does not time its work")
            return times

    def extend(self, prompt: Sequence[int], count: int, among: Sequence[int]) -> tuple[list[int], float]:
        """Goes on from what the server has cached. Returns the new tokens, and its time for all but the first."""
        body = {**_greedy_among(among), "prompt": prompt, "n_predict": count, "cache_prompt": True}
        with self._response("/completion", {**body, "return_tokens": True}) as response:
            answer = json.loads(response.read().decode(errors="replace"))
            if not (seconds := float(_whole(answer, count)["predicted_ms"]) / 1000) > 0:
                raise BadAnswer("it does not time its work")
            return list(map(int, answer["tokens"])), seconds

    def chat(self, request: Mapping[str, object]) -> Any:
        with self._response("/v1/chat/completions", request) as response:
            return json.loads(response.read().decode(errors="replace"))

    def chat_events(self, request: Mapping[str, object]) -> list[str]:
        with self._response("/v1/chat/completions", {**request, "stream": True}) as response:
            return [event for _, event in _events(response)]

    def apply_template(self, messages: Sequence[Mapping[str, str]]) -> str:
        with self._response("/apply-template", {"messages": messages}) as response:
            return str(json.load(response)["prompt"])

    def likeliest(self, prompt: Sequence[int], count: int) -> list[int]:
        """Returns the likeliest next tokens, by a batched pass over the whole prompt, if the server names any."""
        body = {**_GREEDY, "prompt": prompt, "n_predict": 1, "cache_prompt": False, "n_probs": count}
        with self._response("/completion", body) as response:
            steps = json.loads(response.read().decode(errors="replace")).get("completion_probabilities", [])
            return [int(one["id"]) for step in steps[:1] for one in step.get("top_logprobs", ())]


def _greedy_among(tokens: Sequence[int]) -> dict[str, object]:
    """A bias costs the sampler next to nothing, where a grammar would be timed with the model."""
    return {**_GREEDY, "logit_bias": [[token, _BEYOND_ANY_LOGIT] for token in tokens]}


def _events(response: http.client.HTTPResponse) -> Iterator[tuple[float, str]]:
    """Yields the data of each server-sent event, with the time at which it came."""
    while line := response.readline(_LONGEST_LINE):
        now = time.perf_counter()
        kind, _, content = map(str.strip, line.decode(errors="replace").partition(":"))
        if kind == "error" or (kind == "data" and content != "[DONE]" and "error" in json.loads(content)):
            raise BadAnswer(f"it sent an error in mid-stream: {content[:300]}")
        if kind == "data":
            yield now, content


def _whole(last_chunk: Any, count: int) -> Any:
    """Returns an answer's timings. A server that stops early, despite `ignore_eos`, looks very fast."""
    timings = last_chunk["timings"]
    if timings["predicted_n"] != count:
        raise BadAnswer(f"it generated {timings['predicted_n']} tokens, not the {count} that were asked for")
    return timings
