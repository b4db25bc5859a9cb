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
