-- For a rank that uses no device: the time of each probed step, by what its main thread was doing.
-- The causes are those of `gpu_idle`, and `host_ops` is the computing itself. A request goes by
-- its own thread, and the pauses between requests have a NULL `step`.
CREATE VIEW step_causes AS
SELECT rank, step, cause, detail, sum(dur_ns) AS total_ns
FROM cause_pieces
WHERE device IS NULL
GROUP BY rank, step, cause, detail
