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
