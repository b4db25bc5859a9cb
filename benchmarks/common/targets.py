"""How a script prints its figures, and whether each met its target."""


def say(text: str) -> None:
    print(text, flush=True)


def target(text: str, met: bool) -> bool:
    say(f"{'met   ' if met else 'MISSED'} {text}")
    return met
