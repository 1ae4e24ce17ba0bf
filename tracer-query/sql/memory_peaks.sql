-- The highest totals of each allocator, and when, in which step and in which span the allocated
-- bytes first reached theirs. They are NULL where it reports no totals. `device` is NULL for the host.
CREATE VIEW memory_peaks AS
SELECT p.rank, p.device, peak_allocated_bytes, peak_reserved_bytes,
       memory_bytes AS capacity_bytes, time_ns, step, op_name(op_id) AS op, allocations
FROM allocator_peaks p LEFT JOIN devices d ON d.rank = p.rank AND d.device = p.device
