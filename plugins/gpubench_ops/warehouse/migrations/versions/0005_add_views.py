"""Add views."""

from alembic import op

revision = "0005"
down_revision = "0004"

_ALL_MEASUREMENTS = """\
-- Every measurement, of any purpose and outcome, under the names that it was stored with.
SELECT
    m.night AS date,
    s.host,
    s.gpu,
    s.environment,
    s.variant,
    s.model,
    s.suite,
    s.test,
    s.params,
    s.metric,
    m.value,
    s.unit,
    s.better,
    m.status,
    m.reason,
    r.purpose,
    m.quarantine,
    m.excluded,
    f.build,
    f.driver,
    f.image,
    f.kernel,
    f.fields AS fingerprint,
    m.samples,
    m.marks,
    r.started_at,
    m.result_id,
    COALESCE(s.joins_id, s.id) AS history_id,
    m.id AS measurement_id
FROM measurements AS m
JOIN series AS s ON s.id = m.series_id
JOIN results AS r ON r.id = m.result_id
JOIN fingerprints AS f ON f.id = r.fingerprint_id
"""

_ALL_RESULTS = """\
-- Every attempt at a job, also one that failed before it measured anything.
SELECT
    r.night AS date,
    r.host,
    r.gpu,
    r.environment,
    r.variant,
    r.model,
    r.suite,
    r.purpose,
    r.status,
    r.detail,
    f.build,
    f.driver,
    f.image,
    f.kernel,
    r.started_at,
    r.finished_at,
    r.id AS result_id
FROM results AS r
JOIN fingerprints AS f ON f.id = r.fingerprint_id
"""

_NIGHTLY_HISTORY = """\
-- What detection sees: for each history and night, the latest valid nightly or imported attempt.
-- Renamed and imported series appear under the names of the series that they join.
SELECT
    m.night AS date,
    h.host,
    h.gpu,
    h.environment,
    h.variant,
    h.model,
    h.suite,
    h.test,
    h.params,
    h.metric,
    m.value,
    h.unit,
    h.better,
    r.purpose,
    f.build,
    f.driver,
    f.image,
    f.kernel,
    r.started_at,
    m.result_id,
    h.id AS history_id
FROM series AS s
JOIN series AS h ON h.id = COALESCE(s.joins_id, s.id)
JOIN measurements AS m ON m.series_id = s.id
JOIN results AS r ON r.id = m.result_id
JOIN fingerprints AS f ON f.id = r.fingerprint_id
WHERE r.purpose IN ('nightly', 'imported')
    AND m.value IS NOT NULL AND m.quarantine IS NULL AND m.excluded IS NULL
    AND NOT EXISTS (
        SELECT 1
        FROM series AS member
        JOIN measurements AS later ON later.series_id = member.id AND later.night = m.night
        JOIN results AS its ON its.id = later.result_id
        WHERE (member.id = h.id OR member.joins_id = h.id)
            AND its.purpose IN ('nightly', 'imported')
            AND later.value IS NOT NULL AND later.quarantine IS NULL AND later.excluded IS NULL
            AND (its.started_at > r.started_at OR (its.started_at = r.started_at AND later.id > m.id))
    )
"""


def upgrade() -> None:
    op.execute(f"CREATE VIEW all_measurements AS\n{_ALL_MEASUREMENTS}")
    op.execute(f"CREATE VIEW all_results AS\n{_ALL_RESULTS}")
    op.execute(f"CREATE VIEW nightly_history AS\n{_NIGHTLY_HISTORY}")
