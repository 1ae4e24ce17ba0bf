-- The source of each kernel whose launch has one, or whose capture into a graph had. See `op_sources`.
CREATE VIEW kernel_sources AS
SELECT k.rank, k.id, k.name, k.step, k.start_ns, k.dur_ns, source_line, module, stack,
       CASE WHEN in_backward THEN 'forward' ELSE 'exact' END AS basis,
       CAST(NULL AS BIGINT) AS samples, model, layer
FROM sites s JOIN (
    SELECT k.rank, k.id, k.name, k.step, k.start_ns, k.dur_ns, site_id, in_backward
    FROM kernels k JOIN ops o ON o.id = coalesce(k.graph_op_id, k.op_id)
) k ON k.site_id = s.id
UNION ALL
SELECT k.rank, k.id, k.name, k.step, k.start_ns, k.dur_ns, source_line, module, stack, basis,
       samples, NULL AS model, NULL AS layer
FROM sampled_sources s JOIN kernels k ON k.call_id = s.id AND k.graph_op_id IS NULL
