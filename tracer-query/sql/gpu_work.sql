-- Everything that ran on a device: kernels, copies and memsets, one row each.
-- `kind` is `kernel`, or the kind of the copy. Only kernels have a `name` and an `op_name`.
CREATE VIEW gpu_work AS
SELECT rank, id, call_id, op_id, origin, 'kernel' AS kind, name,
       device, stream, step, start_ns, dur_ns, op_name, op_inferred, graph_op_id
FROM kernels
UNION ALL
SELECT rank, id, call_id, op_id, origin, kind, NULL AS name,
       device, stream, step, start_ns, dur_ns, NULL AS op_name, NULL AS op_inferred, graph_op_id
FROM copies
