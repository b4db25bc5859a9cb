"""A message keeps its alert as it then stood, and a view lists the alerts."""

import sqlalchemy as sa
from alembic import op

revision = "0016"
down_revision = "0015"

_ALL_ALERTS = """\
-- Every alert, with a row for each of its series, or for each job or host where it has none.
SELECT
    a.id AS alert_id,
    a.kind,
    a.state,
    a.cause,
    a.culprit,
    a.changed,
    a.opened_at,
    a.closed_at,
    m.host,
    m.gpu,
    COALESCE(s.environment, m.environment) AS environment,
    s.variant,
    m.model,
    m.test,
    s.params,
    m.metric,
    m.change_pct,
    m.first_bad_date,
    m.resolved_date,
    (m.resolved_date IS NULL AND m.lapsed IS NULL AND m.acceptance_id IS NULL) AS is_open,
    m.evidence,
    COALESCE(s.joins_id, s.id) AS history_id
FROM alerts AS a
JOIN alert_members AS m ON m.alert_id = a.id
LEFT JOIN series AS s ON s.id = m.series_id
"""


def upgrade() -> None:
    op.add_column("messages", sa.Column("alert", sa.JSON(none_as_null=True), nullable=True))
    op.execute(f"CREATE VIEW all_alerts AS\n{_ALL_ALERTS}")
