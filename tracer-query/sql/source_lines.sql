-- The time of each source line and module. `gpu_ns` is of the work that it launched, forward and
-- backward. `host_ns` is of its ops and of the stays at it. `cpu_ns`, with --stacks, is of the
-- samples that showed it.
CREATE VIEW source_lines AS
SELECT rank, source_line, module, sum(cpu_ns) AS cpu_ns, sum(gpu_ns) AS gpu_ns,
       sum(host_ns) AS host_ns
FROM (
    SELECT s.rank, source_line, module, CAST(NULL AS BIGINT) AS cpu_ns,
           nullif(device_ns, 0) AS gpu_ns, host_ns
    FROM site_totals t JOIN sites s ON s.id = t.site_id
    UNION ALL
    SELECT rank, source_line, module, period_ns AS cpu_ns, NULL AS gpu_ns, NULL AS host_ns
    FROM samples
    UNION ALL
    SELECT k.rank, source_line, module, NULL AS cpu_ns, dur_ns AS gpu_ns, NULL AS host_ns
    FROM sampled_sources s JOIN kernels k ON k.call_id = s.id AND k.graph_op_id IS NULL
)
WHERE source_line IS NOT NULL
GROUP BY rank, source_line, module
