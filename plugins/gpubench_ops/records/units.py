"""The units that convert into each other, in their usual spellings."""

from fractions import Fraction

UNKNOWN_UNIT = "unknown"  # of an imported table that states none

# Each unit's kind, and its size in the smallest unit of that kind. MB and GB are left out, since tools
# disagree on whether they count in thousands or in 1,024s.
_UNITS: dict[str, tuple[str, Fraction]] = {
    spelling: (kind, Fraction(str(size)))
    for kind, size, spellings in (
        ("time", 0.001, "ps picoseconds"),
        ("time", 1, "ns nanoseconds"),
        ("time", 10**3, "us \N{GREEK SMALL LETTER MU}s microseconds"),
        ("time", 10**6, "ms msec milliseconds"),
        ("time", 10**9, "s sec seconds"),
        ("time", 60 * 10**9, "min minutes"),
        ("memory", 1, "bytes"),
        ("memory", 2**10, "kib"),
        ("memory", 2**20, "mib"),
        ("memory", 2**30, "gib"),
        *(("bandwidth", 2 ** (10 * n), f"{p}b/s") for n, p in enumerate(("", "ki", "mi", "gi", "ti"))),
        *(("flops", 1000**n, f"{p}flops {p}flop/s") for n, p in enumerate(("", "k", "m", "g", "t", "p"))),
        *(("elements", 1000**n, f"{p}elem/s") for n, p in enumerate(("", "k", "m", "g"))),
        ("throughput", 1, "tokens/s tok/s t/s tps tokens_per_s tokens_per_second"),
    )
    for spelling in spellings.split()
}


def conversion_factor(given: str, wanted: str) -> Fraction | None:
    """Returns what a value in `given` is multiplied by to be in `wanted`, or None if they do not convert."""
    if given == wanted:
        return Fraction(1)
    old, new = _UNITS.get(given.casefold()), _UNITS.get(wanted.casefold())
    return old[1] / new[1] if old and new and old[0] == new[0] else None
