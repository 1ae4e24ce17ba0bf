-- Everything that ran on a device: kernels, copies and memsets, one row each.
-- `kind` is `kernel`, or the kind of the copy. Only kernels have a `name`.
CREATE VIEW gpu_work AS
SELECT rank, id, call_id, op_id, origin, 'kernel' AS kind, name,
       device, stream, step, start_ns, dur_ns
FROM kernels
UNION ALL
SELECT rank, id, call_id, op_id, origin, kind, NULL AS name,
       device, stream, step, start_ns, dur_ns
FROM copies
