"""On a real GPU: are two causes on one series told apart, from their first night to their last?

The "builds" are scripts around real llama-bench, as in gpu_alert_drill.py, and the alert settings are the defaults.
Commits A and B land on one day. Half of A is given back; A is accepted, and then reverted; and a variable of the
environment takes away B's cost. Last, another variable slows every build, and is taken back. Every night has a new
commit, so the code is always a suspect.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.common.drill_lab import Lab, about, culprits, says_fixed, says_what_is_left
from benchmarks.common.faults import preloading
from benchmarks.common.targets import say, target
from benchmarks.drills.gpu_alert_drill import say_noise, script_lab, script_parser, write_program

_A_PCT, _B_PCT, _MACHINE_PCT = 20, 10, 25
_GOOD_NIGHTS, _MOST_NIGHTS = 5, 3
# Each cause is a file of its own, so that it reverts cleanly whatever came after it. Their losses multiply.
_PRELUDE = """here=$(dirname "$0") losses=${MACHINE_PCT:-0}
. "$here/sizes"
for cause in "$here"/*.cause; do [ -e "$cause" ] && . "$cause"; done
export SLOW_PCT=$(echo $losses | awk '{k = 1; for (i = 1; i <= NF; i++) k *= 1 - $i / 100; print 100 - 100 * k}')
"""


def harmless(lab: Lab, count: int = 1) -> None:
    for _ in range(count):
        lab.commit("Change nothing")


def commit_file(lab: Lab, name: str, line: str, subject: str) -> str:
    (lab.repository / "programs" / name).write_text(f"{line}\n")
    return lab.commit(subject)


def nights(lab: Lab, most: int, done: Callable[[], object] = lambda: False) -> list[dict[str, str]]:
    """Returns the messages of the nights until `done`, and of one more, which must not say it all again."""
    told = len(lab.messages)
    if lab.nights_until(lambda _: done(), most, lambda: harmless(lab)):
        harmless(lab)
        lab.night()
        harmless(lab)
    return lab.messages[told:]


def next_messages(lab: Lab) -> list[dict[str, str]]:
    told = len(lab.messages)
    return nights(lab, _MOST_NIGHTS, lambda: lab.messages[told:])


def set_variables(lab: Lab, **variables: int) -> None:
    say(f"\nThe environment's variables are now {variables}.")
    lab.host["environments"]["drill"]["variables"] = {name: str(pct) for name, pct in variables.items()}


def two_commits(lab: Lab) -> Iterator[bool]:
    harmless(lab, 2)
    a = commit_file(lab, "a.cause", 'losses="$losses $A_PCT"', "Add A")
    harmless(lab, 2)
    b = commit_file(lab, "b.cause", f'losses="$losses ${{B_PCT:-{_B_PCT}}}"', "Add B")
    harmless(lab, 2)
    say(f"\nEight commits land. A, {a[:12]}, costs {_A_PCT}%, and B, {b[:12]}, costs {_B_PCT}%.")
    messages = nights(lab, _MOST_NIGHTS, lambda: {a, b} <= set(culprits(lab.alerts())))
    named = sorted("A" * (a[:12] in one["title"]) + "B" * (b[:12] in one["title"]) for one in messages)
    yield target(f"two messages, one for each: {named}", named == ["A", "B"])

    say("\nA commit gives back half of A.")
    commit_file(lab, "sizes", f"A_PCT={_A_PCT / 2}", "Make A cheaper")
    messages = next_messages(lab)
    yield says_what_is_left(alert := about(lab.alerts(), a), messages, _A_PCT / 2)
    yield target(
        "A and B are open, and nothing else", sorted(map(str, culprits(lab.alerts()))) == sorted([a, b])
    )

    say("\nA is accepted, and a night later it is reverted.")
    if alert and alert.state == "open":
        lab.accept(alert)
    yield target("accepting sends nothing", not nights(lab, 1))
    lab.git("revert", "--no-edit", a)
    messages = nights(lab, 2)
    alarms = [one["title"] for one in messages if one["type"] != "info"]
    yield target(
        f"B alone is open, and no alarm is sent: {alarms}", culprits(lab.alerts()) == [b] and not alarms
    )

    set_variables(lab, B_PCT=0)
    messages = next_messages(lab)
    yield says_fixed(about(lab.alerts(), b), messages, "variables")


def slow_machine(lab: Lab) -> Iterator[bool]:
    known = {alert.id for alert in lab.alerts()}
    set_variables(lab, B_PCT=0, MACHINE_PCT=_MACHINE_PCT)
    causes = [one["message"].partition("Cause: ")[2].splitlines()[0] for one in next_messages(lab)]
    raised = [alert for alert in lab.alerts() if alert.id not in known and alert.kind == "regression"]
    is_blamed = len(raised) == 1 and set(causes) == {"environment"}
    yield target(f"one alert, and its messages blame the environment: {causes}", is_blamed)
    sizes = [round(alert.series[0].change_pct or 0, 1) for alert in raised]
    is_near = [abs(size + _MACHINE_PCT) < _MACHINE_PCT / 5 for size in sizes] == [True]
    yield target(f"its size is within a fifth of the planted {_MACHINE_PCT}%: {sizes}", is_near)
    set_variables(lab, B_PCT=0)
    messages = next_messages(lab)
    alert = next((one for one in lab.alerts() if raised and one.id == raised[0].id), None)
    yield says_fixed(alert, messages, "variables")
    yield target("nothing is left open", not culprits(lab.alerts()))


def main() -> int:
    arguments = script_parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        lab = script_lab(Path(folder), arguments)
        preload = preloading(Path(folder))
        write_program(lab, arguments.bin_dir, preload, prelude=_PRELUDE)
        commit_file(lab, "sizes", f"A_PCT={_A_PCT}", "Start")
        met = [target(f"{_GOOD_NIGHTS} good nights send nothing", not nights(lab, _GOOD_NIGHTS))]
        say_noise(lab)
        try:
            met += [*two_commits(lab), *slow_machine(lab)]
        finally:
            lab.keep((arguments.keep or Path(folder)) / "two-causes.db")
        return not all(met)


if __name__ == "__main__":
    sys.exit(main())
