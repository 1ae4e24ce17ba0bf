-- With --stacks: the time of each source line and module. `cpu_ns` is of the samples that showed it,
-- and `gpu_ns` of the kernels that it likely launched.
CREATE VIEW source_lines AS
SELECT rank, source_line, module, sum(cpu_ns) AS cpu_ns, sum(gpu_ns) AS gpu_ns
FROM (
    SELECT rank, source_line, module, period_ns AS cpu_ns, CAST(NULL AS BIGINT) AS gpu_ns FROM samples
    UNION ALL
    SELECT rank, source_line, module, CAST(NULL AS BIGINT) AS cpu_ns, dur_ns AS gpu_ns FROM kernel_sources
)
WHERE source_line IS NOT NULL
GROUP BY rank, source_line, module
