-- Where a DataLoader's fetching goes, running or asleep: in the job itself and, with --stacks, in
-- its workers. `stack` is one that has the line.
CREATE VIEW input_lines AS
WITH own AS (SELECT DISTINCT rank, pid FROM processes),
fetching AS (SELECT * FROM sites WHERE stack LIKE '%utils/data/_utils/fetch.py%')
SELECT rank, source_line, module, sum(ns) AS total_ns, min(stack) AS stack
FROM (
    SELECT s.rank, source_line, module, stack, host_ns AS ns
    FROM fetching s JOIN site_totals t ON t.site_id = s.id
    UNION ALL
    SELECT s.rank, source_line, module, stack, dur_ns AS ns
    FROM fetching s JOIN stays w ON w.site_id = s.id LEFT JOIN own o ON o.rank = w.rank AND o.pid = w.pid
    WHERE o.pid IS NULL
    UNION ALL
    SELECT s.rank, source_line, module, stack, period_ns AS ns
    FROM samples s LEFT JOIN own o ON o.rank = s.rank AND o.pid = s.pid
    WHERE o.pid IS NULL AND stack LIKE '%utils/data/_utils/fetch.py%'
)
GROUP BY rank, source_line, module
