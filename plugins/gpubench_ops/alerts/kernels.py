"""Names the GPU kernels that a commit slowed, from profiles of the two builds that were run in pairs."""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.analysis.kernels import Profile, SlowedKernel, slowed_kernels
from gpubench_ops.analysis.verdict.evidence import Commit
from gpubench_ops.records import GPU_US, KERNEL_US, TOKENS_PER_S, content_id
from gpubench_ops.records.commits import same_commit
from gpubench_ops.records.facts import ProfileFacts
from gpubench_ops.warehouse.evidence import read_measured
from gpubench_ops.warehouse.tables.alerts import AlertMember, CommitRange
from gpubench_ops.warehouse.tables.results import ResultRow, Series


def operations_experiment(series_id: int, builds: Sequence[str]) -> str:
    """Returns the id of the experiment that times the operations of a series' model on two builds."""
    return content_id("operations", series_id, *builds)


def operation_profiles(
    session: Session, members: Sequence[AlertMember], builds: Sequence[str]
) -> list[tuple[Profile, Profile]]:
    """Returns the pairs of the first member whose operations were timed on these builds."""
    for member in (m for m in members if m.series_id and m.metric == TOKENS_PER_S.name and m.proven_by_pairs):
        query = select(ResultRow.pair, ResultRow.side, ResultRow.document).where(
            ResultRow.night >= member.first_bad_date,
            ResultRow.experiment == operations_experiment(member.series_id or 0, builds),
        )
        pairs: dict[int | None, dict[str | None, Profile]] = defaultdict(dict)
        for pair, side, document in session.execute(query.order_by(ResultRow.pair, ResultRow.started_at)):
            for profile in ProfileFacts.model_validate(document.get("facts", {})).profiles.values():
                pairs[pair][side] = profile
        if whole := [(both["old"], both["new"]) for both in pairs.values() if len(both) == 2]:
            return whole
    return []


def kernels_slowed_between(
    session: Session, members: Sequence[AlertMember], builds: Sequence[str]
) -> list[SlowedKernel]:
    """Goes by the Vulkan profile, or else by the operations that were timed alone."""
    return _slowed_in_profile(session, members, builds) or slowed_kernels(
        operation_profiles(session, members, builds)
    )


def _slowed_in_profile(
    session: Session, members: Sequence[AlertMember], builds: Sequence[str]
) -> list[SlowedKernel]:
    """Reads the pairs of the first member whose series comes from a profile."""
    member = next(
        (m for m in members if m.metric in (GPU_US.name, KERNEL_US.name) and m.proven_by_pairs), None
    )
    if not (member and member.series_id):
        return []

    def profile(result_id: str) -> dict[str, float]:
        facts = session.get_one(ResultRow, result_id).document.get("facts", {})
        return ProfileFacts.model_validate(facts).profiles.get(member.test or "", {})

    pairs = read_measured(session, [member.series_id])[0][member.series_id].pairs
    key = CommitRange.key_of(session.get_one(Series, member.series_id))
    ranges = session.scalars(select(CommitRange.commits).filter_by(environment=key))
    commits = [Commit(*commit) for listed in ranges for commit in listed]
    # A commit may have run as another that builds the same programs.
    old, new = ({name, *(one.build for one in commits if one.commit == name)} for name in builds)
    ours = (
        pair
        for pair in pairs
        if any(same_commit(pair.old_build, name) for name in old)
        and any(same_commit(pair.new_build, name) for name in new)
    )
    profiles = [(profile(pair.result_ids[0]), profile(pair.result_ids[1])) for pair in ours]
    return slowed_kernels([both for both in profiles if all(both)])
