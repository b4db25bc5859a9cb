"""Histories in which two things happen at once. Each is a day's events at a time: a night follows each `yield`.

Random lives draw from them, and tests/lab/test_stories.py holds each to its right outcome.
"""

from collections.abc import Callable, Iterator

from tests.lab.lab import Lab
from tests.lab.world import Effect, Series

Days = Iterator[None]
Story = Callable[[Lab, frozenset[Series]], Days]
_PATIENCE = 6  # nights for which somebody waits for an alert to triage


def _nights(count: int) -> Days:
    yield from [None] * count


def _loss(lab: Lab, series: frozenset[Series], pct: float) -> Effect:
    """Pushes a slow commit. Half of them are soon rewritten, so that they do not revert cleanly."""
    lab.world.push(effect := Effect("speed", series, -pct))
    if lab.world.events.random() < 0.5:
        lab.world.rewrite(effect)
    return effect


def _end(lab: Lab, effect: Effect, left: float | None = None) -> None:
    """Reverts a commit, or fixes it under another title. A force-push may have taken it out already."""
    world = lab.world
    if effect in world.head.shares and left is None:
        world.revert(effect)
    elif effect in world.head.shares:
        world.fix(effect, left or 0, in_place=world.events.random() < 0.5)


def _accept(lab: Lab, cause: str = "code") -> Days:
    """Accepts the next regression with this cause on the morning after it opens."""
    known = {alert.id for alert in lab.alerts}
    for _ in range(_PATIENCE):
        yield
        new = (a for a in lab.alerts if a.id not in known and a.state == "open" and a.kind == "regression")
        if alert := next((alert for alert in new if alert.cause == cause), None):
            lab.triage(alert, "accept")
            return


def accepted_before_a_larger_loss_shows(lab: Lab, series: frozenset[Series]) -> Days:
    world = lab.world
    first, second, *_ = world.setup.load_s
    world.push(Effect("speed", world.of(first), -4), Effect("speed", world.of(second), -60))
    lab.rest(second)
    yield from _accept(lab)
    lab.rest(None)
    yield from _nights(2)


def a_loss_after_an_accepted_one_that_was_not_searched(lab: Lab, series: frozenset[Series]) -> Days:
    lab.allow_re_runs(False)
    _loss(lab, series, 11)
    yield from _accept(lab)
    _loss(lab, series, 30)
    yield from _nights(4)
    lab.allow_re_runs(True)


def an_accepted_loss_is_reverted_under_an_open_one(lab: Lab, series: frozenset[Series]) -> Days:
    first = _loss(lab, series, 30)
    yield from _accept(lab)
    _loss(lab, series, 10)
    yield from _nights(2)
    _end(lab, first)
    yield from _nights(2)


def half_of_the_first_of_two_losses_is_given_back(lab: Lab, series: frozenset[Series]) -> Days:
    first = _loss(lab, series, 20)
    yield from _nights(2)
    _loss(lab, series, 10)
    yield from _nights(2)
    _end(lab, first, 0.5)
    yield from _nights(3)


def the_first_of_two_losses_is_fixed_under_another_title(lab: Lab, series: frozenset[Series]) -> Days:
    first = _loss(lab, series, 10)
    yield from _nights(2)
    _loss(lab, series, 20)
    yield from _nights(2)
    _end(lab, first, 0)
    yield from _nights(3)


def a_commit_is_reverted_under_an_accepted_driver(lab: Lab, series: frozenset[Series]) -> Days:
    lab.world.upgrade(Effect("speed", series, -25))
    commit = _loss(lab, series, 15)
    yield from _accept(lab, "driver")
    yield
    _end(lab, commit)
    yield from _nights(2)


def a_driver_slows_only_old_builds(lab: Lab, series: frozenset[Series]) -> Days:
    lab.world.push(mark := Effect("mark", series, 0))
    yield from _nights(3)
    lab.world.upgrade(Effect("speed", series, -15, only_without=mark))
    yield from _nights(5)


def a_driver_slows_only_builds_after_an_old_commit(lab: Lab, series: frozenset[Series]) -> Days:
    lab.world.push(mark := Effect("mark", series, 0))
    yield from _nights(11)
    lab.world.upgrade(Effect("speed", series, -25, only_with=mark))
    yield from _nights(3)


def a_driver_removes_a_commits_cost(lab: Lab, series: frozenset[Series]) -> Days:
    commit = _loss(lab, series, 15)
    yield from _nights(3)
    lab.world.upgrade(cures=[commit])
    yield from _nights(6)


def a_driver_removes_a_commits_cost_and_the_next_one_is_slow(lab: Lab, series: frozenset[Series]) -> Days:
    commit = _loss(lab, series, 10)
    yield from _nights(3)
    lab.world.upgrade(cures=[commit])
    yield
    lab.world.upgrade(Effect("speed", series, -25))
    yield from _nights(3)


def a_loss_is_accepted_once_half_of_it_is_given_back(lab: Lab, series: frozenset[Series]) -> Days:
    commit = _loss(lab, series, 20)
    yield from _nights(2)
    _end(lab, commit, left=0.5)
    yield from _nights(2)
    for alert in [alert for alert in lab.alerts if alert.state == "open"][-1:]:
        lab.triage(alert, "accept")
    yield from _nights(2)


def a_kernel_slows_half_of_all_processes(lab: Lab, series: frozenset[Series]) -> Days:
    lab.world.upgrade(Effect("mode", series, -85, rate=0.5), kernel=True)
    yield from _nights(10)


def a_neighbour_on_the_night_of_an_upgrade(lab: Lab, series: frozenset[Series]) -> Days:
    lab.world.upgrade(kernel=True)
    lab.world.share_the_machine(30)
    yield from _nights(4)


def a_preset_is_edited_on_the_night_of_a_slow_build(lab: Lab, series: frozenset[Series]) -> Days:
    lab.edit_the_preset()
    _loss(lab, series, 40)
    yield from _nights(2)


def a_slow_commit_inside_a_merge(lab: Lab, series: frozenset[Series]) -> Days:
    world = lab.world
    world.merge(Effect("speed", series, -15), world.events.randint(0, 3), world.events.randint(0, 3))
    yield from _nights(2)


def a_commit_trades_generation_for_prompts(lab: Lab, series: frozenset[Series]) -> Days:
    world = lab.world
    world.push(Effect("speed", world.of(test="pp512"), 20), Effect("speed", world.of(test="tg128"), -3))
    yield from _nights(3)


STORIES: tuple[Story, ...] = (
    accepted_before_a_larger_loss_shows,
    a_loss_after_an_accepted_one_that_was_not_searched,
    an_accepted_loss_is_reverted_under_an_open_one,
    half_of_the_first_of_two_losses_is_given_back,
    the_first_of_two_losses_is_fixed_under_another_title,
    a_commit_is_reverted_under_an_accepted_driver,
    a_driver_slows_only_old_builds,
    a_driver_slows_only_builds_after_an_old_commit,
    a_driver_removes_a_commits_cost,
    a_driver_removes_a_commits_cost_and_the_next_one_is_slow,
    a_loss_is_accepted_once_half_of_it_is_given_back,
    a_kernel_slows_half_of_all_processes,
    a_neighbour_on_the_night_of_an_upgrade,
    a_preset_is_edited_on_the_night_of_a_slow_build,
    a_slow_commit_inside_a_merge,
    a_commit_trades_generation_for_prompts,
)


def play(lab: Lab, story: Story, series: frozenset[Series]) -> None:
    """Lives through one story, with nothing else but harmless commits."""
    world = lab.world
    world.next_day()
    world.push_harmless(2)
    for _ in story(lab, series):
        world.push_harmless(2)
        lab.night()
        world.next_day()
