-- Host and device time by op name. Annotations and autograd spans are not ops.
--
--   total_ns  Host time, with everything inside. An op that calls itself counts twice.
--   self_ns   Host time less that of the spans directly inside. CUDA calls stay in, so an op that
--             waits for the device shows the wait.
--   gpu_ns    Time of the kernels and copies that the op itself launched; NULL if there are none.
--   inferred_gpu_ns
--             The part of `gpu_ns` that comes from steps without ops, or from replays of a graph
--             that the op was captured into. The other columns lack those.
--
-- A call whose end was not seen counts in `calls` and `gpu_ns`, and adds no host time.
CREATE VIEW op_totals AS
WITH own AS (
    SELECT rank, name, count(*) AS calls, sum(dur_ns) AS total_ns
    FROM ops
    WHERE kind = 'op'
    GROUP BY rank, name
),
inside AS (
    SELECT rank, op_name(parent_id) AS name, sum(dur_ns) AS inside_ns
    FROM ops
    WHERE op_kind(parent_id) = 'op' AND op_status(parent_id) IN ('ok', 'unwound')
      AND name NOT LIKE 'Compile#%' -- It lies beside the compiler's own spans, and covers them.
    GROUP BY 1, 2
),
launched AS (
    SELECT rank,
           CASE WHEN op_inferred THEN op_name
                WHEN op_kind(graph_op_id) = 'op' THEN op_name(graph_op_id)
                ELSE op_name(op_id) END AS name,
           sum(dur_ns) AS gpu_ns,
           sum(CASE WHEN op_inferred OR op_kind(graph_op_id) = 'op' THEN dur_ns END) AS inferred_gpu_ns
    FROM gpu_work
    WHERE op_inferred IS TRUE OR op_kind(graph_op_id) = 'op' OR op_kind(op_id) = 'op'
    GROUP BY 1, 2
)
SELECT own.rank, own.name, calls, total_ns, total_ns - coalesce(inside_ns, 0) AS self_ns, gpu_ns,
       inferred_gpu_ns
FROM own
LEFT JOIN inside ON inside.rank = own.rank AND inside.name = own.name
LEFT JOIN launched ON launched.rank = own.rank AND launched.name = own.name
