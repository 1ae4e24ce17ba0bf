-- A server's steps, by phase. One lasts until its last work on the device has ended. Quantiles are
-- exact, interpolated between steps. The pause before a step counts for that step's phase:
--
--   between_ns  No step was under way, and the host worked, as on scheduling and sampling.
--   waiting_ns  The server had no work.
--
-- The shares are of the rank's time from its first step to its last.
CREATE VIEW serving AS
SELECT rank, phase, count(*) AS steps, sum(dur_ns) AS total_ns,
       percentile_cont(CAST(dur_ns AS DOUBLE), 0.5) AS p50_ns,
       percentile_cont(CAST(dur_ns AS DOUBLE), 0.95) AS p95_ns,
       percentile_cont(CAST(dur_ns AS DOUBLE), 0.99) AS p99_ns,
       max(dur_ns) AS max_ns,
       avg(between_ns) AS mean_between_ns, sum(between_ns) AS between_ns,
       sum(waiting_ns) AS waiting_ns,
       CAST(sum(between_ns) AS DOUBLE)
           / nullif(sum(sum(elapsed_ns)) OVER (PARTITION BY rank), 0) AS between_share,
       CAST(sum(waiting_ns) AS DOUBLE)
           / nullif(sum(sum(elapsed_ns)) OVER (PARTITION BY rank), 0) AS waiting_share
FROM serving_steps
GROUP BY rank, phase
