-- The distribution of step time on each rank. Quantiles are exact, interpolated between steps.
-- Where the host runs ahead, a step takes as long as the device needs for it.
-- `sources` lists what marked the ends of the steps. `probed` counts those whose ops were recorded.
CREATE VIEW step_times AS
WITH spread AS (
    SELECT rank, count(*) AS steps, min(dur_ns) AS min_ns, max(dur_ns) AS max_ns,
           sum(probed) AS probed,
           percentile_cont(CAST(dur_ns AS DOUBLE), 0.25) AS p25_ns,
           percentile_cont(CAST(dur_ns AS DOUBLE), 0.5) AS median_ns,
           percentile_cont(CAST(dur_ns AS DOUBLE), 0.75) AS p75_ns,
           percentile_cont(CAST(dur_ns AS DOUBLE), 0.95) AS p95_ns,
           percentile_cont(CAST(dur_ns AS DOUBLE), 0.99) AS p99_ns
    FROM step_paces
    GROUP BY rank
),
marks AS (
    SELECT rank, string_agg(source, ', ' ORDER BY source) AS sources
    FROM (SELECT DISTINCT rank, source FROM steps)
    GROUP BY rank
)
SELECT spread.rank, steps, sources, min_ns, p25_ns, median_ns, p75_ns, max_ns, probed,
       p95_ns, p99_ns
FROM spread JOIN marks ON marks.rank = spread.rank
