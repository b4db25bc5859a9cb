"""Proves a small culprit once more, by reverting it on a later build.

A search picks the two builds that differ most, so their difference may be their own luck. Two other builds have no
part in that.
"""

from collections.abc import Sequence

from gpubench_ops.analysis.verdict.findings import Request
from gpubench_ops.analysis.verdict.lasting import BELIEVED
from gpubench_ops.analysis.verdict.moves import PATIENCE, Move
from gpubench_ops.analysis.verdict.search import NO_CULPRIT, Search, Span, is_shared
from gpubench_ops.analysis.verdict.timeline import Timeline
from gpubench_ops.analysis.verdict.trials import UNCHANGED

_MOST_PAIRS = 12  # beyond these, the builds' own luck is larger than the noise


def proven_again(
    timeline: Timeline, move: Move, search: Search, spans: Sequence[Span]
) -> tuple[list[Span], list[Request]]:
    """Leaves out the culprits that a revert clears. A step that is left with none stays a range.

    That is told with a commit which other series still blame, since a revert's build has luck of its own too.
    """
    kept, requests = list[Span](), list[Request]()
    for span in spans:
        is_small = (
            span.is_culprit and search.floor and 0 < span.trial.size < search.scatter.least_step(BELIEVED)
        )
        onto = next((b for b in (search.commits[-1].build, *search.later) if b != span.new.build), None)
        found = _is_cleared(timeline, span, onto) if is_small and onto and not span.merge else False
        kept += [span] * (found is not True)
        can_ask = move.end >= timeline.last - PATIENCE and span.trial.machine == timeline.machine_now
        if isinstance(found, Request) and can_ask and not _is_borne_out(search, span):
            requests.append(found)
    if not (kept or move.is_partial):
        shared = next((span.new for span in spans if is_shared(span.new, search.suspects)), None)
        kept.append(Span(search.commits[0], search.commits[-1], move.trial, NO_CULPRIT, suspect=shared))
    return kept, requests


def _is_borne_out(search: Search, span: Span) -> bool:
    """A series that did not pick the commit may have two other builds already: the night's own, and its control."""
    nightly = search.nightly
    if not (nightly and nightly.machine == span.trial.machine and is_shared(span.new, search.suspects)):
        return False
    if search.has_halved(but_for=span.old.build) or {nightly.old, nightly.new} & {
        span.old.build,
        span.new.build,
    }:
        return False
    others = sum(one.trial.size for one in search.spans if one is not span)
    return nightly.less(others).log_odds(span.trial.size) >= UNCHANGED


def _is_cleared(timeline: Timeline, span: Span, onto: str) -> bool | Request:
    if (span.new.commit, onto) not in timeline.evidence.reverts:
        return Request("revert", span.new.commit, onto)
    if (reverted := timeline.evidence.reverts[span.new.commit, onto]) in (None, onto):
        return False
    trial = timeline.trials.of(str(reverted), onto, span.trial.machine)
    # Each of a culprit's many series would else have its own chance of clearing it by mistake.
    prior = UNCHANGED * is_shared(span.new, timeline.evidence.suspects("regression"))
    odds, count = prior + trial.log_odds(span.trial.size), len(trial.differences)
    if count >= _MOST_PAIRS or (count >= 2 and abs(odds) >= UNCHANGED):
        return odds < 0
    return False if trial.is_spent else Request("retest", trial.old, trial.new, 2 if count < 2 else 1)
