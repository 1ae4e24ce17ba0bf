-- Device time by what accounts for it. Origin `none` is the time that nothing does.
-- `total_ns` adds durations up, so work on parallel streams counts more than once.
CREATE VIEW origin_totals AS
SELECT rank, origin, count(*) AS runs, sum(dur_ns) AS total_ns
FROM gpu_work
GROUP BY rank, origin
