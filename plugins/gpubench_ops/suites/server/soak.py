"""Several hundred tiny requests, and the memory that each leaves behind."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

from gpubench_ops.runner.passage import passage
from gpubench_ops.runner.server_client import BadAnswer
from gpubench_ops.runner.server_session import Session

_PROMPT, _ANSWER = 2, 2
_ROUNDS, _WARMING_ROUNDS = 10, 2


def growth_kib(readings_mib: Sequence[float | None], requests_between: int) -> float | None:
    """Returns the growth a request in the median round, so that a pool or a shader that is made once is no leak."""
    known = [reading for reading in readings_mib if reading]
    if len(known) < len(readings_mib):
        return None
    return 1024 * statistics.median(after - before for before, after in pairwise(known)) / requests_between


def _send(request: Callable[[Sequence[int], int], object], prompt: Sequence[int]) -> None:
    try:
        request(prompt, _ANSWER)
    except BadAnswer as fault:
        if not fault.blames_the_model:
            raise


def soak(session: Session, requests: int, at_once: int) -> dict[str, float | None]:
    """Returns the KiB that a request leaves in the memory of the `host` and of the `gpu`, where it can be read."""
    client, each = session.client, requests // _ROUNDS
    (text,) = session.ask([partial(client.tokenize, passage(None, 1), at_start=False)])
    readings: dict[str, list[float | None]] = {"host": [], "gpu": []}
    for round_ in range(_ROUNDS):
        prompts = ([text[(round_ * each + n + at) % len(text)] for at in range(_PROMPT)] for n in range(each))
        kinds = (client.generate, client.stream)
        session.ask([partial(_send, kinds[n % 2], prompt) for n, prompt in enumerate(prompts)], at_once)
        if round_ + 1 >= _WARMING_ROUNDS:
            readings["host"].append(session.server.ram_mib())
            readings["gpu"].append(session.server.vram_mib())
    return {memory: growth_kib(own, each) for memory, own in readings.items()}
