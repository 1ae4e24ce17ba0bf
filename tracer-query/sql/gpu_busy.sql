-- How much of the time each device had work of the traced process to run.
--
-- Only the time that CUPTI covered counts: outside it, an idle device and an unwatched one look
-- the same. A rank has no rows if CUPTI was missing, or if its coverage has no known end.
CREATE VIEW gpu_busy AS
WITH coverage AS (
    SELECT rank, start_ns, end_ns - start_ns AS dur_ns
    FROM sources
    WHERE source = 'cupti' AND end_ns > start_ns
),
covered AS (
    SELECT rank, sum(dur_ns) AS covered_ns FROM coverage GROUP BY rank
),
shares AS (
    SELECT b.rank, b.device, NULL AS name,
           overlap_ns(b.start_ns, b.dur_ns, c.start_ns, c.dur_ns) AS busy_ns
    FROM coverage c JOIN busy_intervals b ON b.rank = c.rank
    UNION ALL
    -- These rows bring the names, and the devices that ran nothing.
    SELECT rank, device, name, 0 AS busy_ns FROM devices
),
busy AS (
    SELECT rank, device, max(name) AS name, sum(busy_ns) AS busy_ns
    FROM shares
    GROUP BY rank, device
)
SELECT busy.rank, device, name, busy_ns, covered_ns,
       CAST(busy_ns AS DOUBLE) / covered_ns AS busy_share
FROM covered JOIN busy ON busy.rank = covered.rank
