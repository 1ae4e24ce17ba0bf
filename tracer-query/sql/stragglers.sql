-- For each rank that met others in collectives: how long they waited for it, and it for them.
-- `step_delay_ns` and the shares of time are of whole steps, if it has any.
--
--   last_share  The share of those collectives to which it came last.
--   doing       What it spends more of its time on than the others do: a cause of `gpu_idle`,
--               `asleep`, or the device's `compute` or `copies`.
CREATE VIEW stragglers AS
WITH spent AS (
    SELECT rank, CASE WHEN detail = 'asleep' THEN detail ELSE cause END AS doing, total_ns AS ns
    FROM cause_totals WHERE cause <> 'waiting'
    UNION ALL
    SELECT rank, part, CASE part WHEN 'compute' THEN compute_ns WHEN 'copies' THEN exposed_memory_ns
                                 ELSE exposed_communication_ns END
    FROM device_times, (VALUES ('compute'), ('copies'), ('communication')) AS parts (part)
    WHERE device IS NOT NULL AND step IS NULL
),
shares AS (
    SELECT rank, doing,
           CAST(sum(ns) AS DOUBLE) / nullif(sum(sum(ns)) OVER (PARTITION BY rank), 0) AS share
    FROM spent GROUP BY rank, doing
),
excesses AS (
    SELECT rank, doing, share - sum(share) OVER (PARTITION BY doing) / ranks AS excess
    FROM shares, (SELECT count(*) AS ranks FROM rank_delays)
    WHERE doing NOT IN ('communication', 'unknown')
),
reasons AS (
    SELECT rank, first_value(doing ORDER BY excess DESC, doing) AS doing
    FROM excesses WHERE excess > 0.01 GROUP BY rank
)
SELECT d.rank, delay_ns, steady_delay_ns / nullif(steps, 0) AS step_delay_ns,
       CAST(steady_delay_ns AS DOUBLE) / nullif(steady_ns, 0) AS delay_share,
       wait_ns, CAST(steady_wait_ns AS DOUBLE) / nullif(steady_ns, 0) AS wait_share,
       matched AS collectives, CAST(last AS DOUBLE) / matched AS last_share, doing
FROM rank_delays d LEFT JOIN reasons r ON r.rank = d.rank
