"""The alerts as they stand, for a terminal or a script."""

from pydantic import Field
from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.alerts import wording
from gpubench_ops.alerts.caveats import Caveats, read_caveats
from gpubench_ops.alerts.lifecycle import ACKNOWLEDGED, LISTED, OPEN
from gpubench_ops.alerts.outbox import undelivered
from gpubench_ops.alerts.view import AlertView, SeriesView, view_alert, view_suspects
from gpubench_ops.records import Record
from gpubench_ops.warehouse.tables.alerts import Alert

_SUSPECTS_SHOWN = 10


class Listing(Record):
    alerts: tuple[AlertView, ...]
    suspected: tuple[SeriesView, ...]
    undelivered: tuple[str, ...]
    caveats: Caveats = Field(exclude=True)

    def has_open(self, *kinds: str) -> bool:
        """Acknowledging an alert does not fix it; muting or accepting it does silence it."""
        return any(alert.kind in kinds and alert.state in (OPEN, ACKNOWLEDGED) for alert in self.alerts)

    def text(self, *, every_suspect: bool = False) -> str:
        lines = [f"{alert.id:>4}  {alert.state:<12}  {wording.title(alert)}" for alert in self.alerts]
        lines = [*lines, *filter(None, [self.caveats.said()])] if lines else [self.caveats.when_none_is_open]
        if shown := self.suspected[: None if every_suspect else _SUSPECTS_SHOWN]:
            lines += ["", "Suspected, and not told to anyone:"]
            lines += [f"  {wording.series_line(s)}; {s.evidence}" for s in shown]
        if left := len(self.suspected) - len(shown):
            lines.append(f"  and {left} more: `gpubench alerts --all`")
        return "\n".join([*lines, *self.undelivered])


def list_alerts(session: Session, states: tuple[str, ...] | None = LISTED) -> Listing:
    query = select(Alert).order_by(Alert.id)
    alerts = session.scalars(query.where(Alert.state.in_(states)) if states else query).all()
    return Listing(
        alerts=tuple(view_alert(session, alert) for alert in alerts),
        suspected=tuple(view_suspects(session)),
        undelivered=tuple(map(str, undelivered(session))),
        caveats=read_caveats(session),
    )
