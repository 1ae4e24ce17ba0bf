-- The source of each op that has one.
--
--   basis    `exact`, or `forward` for an op of the backward pass, which has its forward op's.
--            With --stacks, an op without a site has a likely source: `sampled` if samples fell in
--            the outermost op around it, and `sampled in other steps` if at the same place there.
--   samples  How many of those showed this stack.
CREATE VIEW op_sources AS
SELECT o.rank, o.id, o.name, o.step, o.start_ns, o.dur_ns, source_line, module, stack,
       CASE WHEN in_backward THEN 'forward' ELSE 'exact' END AS basis,
       CAST(NULL AS BIGINT) AS samples, model, layer
FROM sites s JOIN ops o ON o.site_id = s.id
UNION ALL
SELECT o.rank, o.id, o.name, o.step, o.start_ns, o.dur_ns, source_line, module, stack, basis,
       samples, NULL AS model, NULL AS layer
FROM sampled_sources s JOIN ops o ON o.id = s.id
WHERE o.site_id IS NULL
