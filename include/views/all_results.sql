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
