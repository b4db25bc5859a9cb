"""Store each driver verdict as a Comparison: its failures become rows, and what it could not judge its gate."""

# A migration imports nothing else, so its JSON has no type.
# mypy: disable-error-code="type-arg"

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"

_TOLERANCE_PCT = 5.0


def upgrade() -> None:
    verdicts = sa.table("verdicts", sa.column("id", sa.Text), sa.column("document", sa.JSON))
    connection = op.get_bind()
    for id_, old in connection.execute(sa.select(verdicts)).all():
        connection.execute(verdicts.update().where(verdicts.c.id == id_).values(document=_comparison(old)))


def _comparison(old: dict) -> dict:
    parts = [_part(one) for one in old["comparisons"]]
    rows = [row | {"part": index} for index, one in enumerate(old["comparisons"]) for row in _rows(one)]
    gate = _gate(rows, old.get("unjudged", []))
    notes = [*old["notes"], *(note for one in old["comparisons"] for note in one["notes"])]
    kinds = {part["by"] for part in parts}
    return {
        "by": kinds.pop() if len(kinds) == 1 else "machine",
        **{side: "; ".join(dict.fromkeys(part[side] for part in parts)) for side in ("old", "new")},
        "evidence": "a backfill, paired by commit" if old["kind"] == "backfill" else "adjacent pairs of runs",
        "series": rows,
        "gate": gate,
        "parts": parts,
        "notes": [note for note in dict.fromkeys(notes) if note not in gate["reasons"]],
        "result_ids": list(dict.fromkeys(id_ for one in old["comparisons"] for id_ in one["result_ids"])),
        **{key: old[key] for key in ("dates", "id", "made_at")},
    }


def _part(old: dict) -> dict:
    sides, changed = (old["old"], old["new"]), old["changed"]
    by = "environment"
    names = [side["environment"] + f" ({side['driver']})" * bool(side["driver"]) for side in sides]
    if sides[0]["environment"] == sides[1]["environment"]:
        by = next((name for name in ("driver", "kernel", "image") if name in changed), by)
        names = changed.get(by, names)
    return {
        "by": by,
        "old": names[0],
        "new": names[1],
        "environment": sides[1]["environment"],
        **{key: old[key] for key in ("host", "changed", "no_partner")},
    }


def _rows(old: dict) -> list[dict]:
    """A failure was stored once for its test, so its row has no metric."""
    failures = [
        {key: failure[key] for key in ("suite", "model", "test")}
        | {"metric": "", "unit": "", "outcome": outcome}
        | {side: {"failure": failure["status"], "reason": failure["reason"], "builds": failure["builds"]}}
        for name, outcome, side in (
            ("new_failures", "newly failing", "new_basis"),
            ("mended_failures", "mended", "old_basis"),
        )
        for failure in old[name]
    ]
    place = {"host": old["host"], "environment": old["new"]["environment"]}
    return [place | row for row in (*old["changes"], *failures)]


def _rules_out_a_loss(row: dict) -> bool:
    """Rows from before the gate do not say which way is worse, so both ends of the interval count."""
    if row["outcome"] != "undecided" or row.get("gate") == "pass":
        return True
    return all(row.get(end) is not None and abs(row[end]) < _TOLERANCE_PCT for end in ("low_pct", "high_pct"))


def _gate(rows: list[dict], unjudged: list[str]) -> dict:
    def name(row: dict) -> str:
        return f"{row['environment']} / {row['model']}, {row['test']} {row['metric']}".rstrip()

    failed = [
        f"{name(row)}: {row['outcome']}" for row in rows if row["outcome"] in ("worse", "newly failing")
    ]
    unknown = unjudged or [
        f"{name(row)}: a loss is not ruled out" for row in rows if not _rules_out_a_loss(row)
    ]
    unknown = unknown or ["nothing could be compared"] * (not rows)
    result = "fail" if failed else "undecided" if unknown else "pass"
    return {"result": result, "tolerance_pct": _TOLERANCE_PCT, "reasons": failed or unknown}
