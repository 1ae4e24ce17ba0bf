-- The totals of `collective_waits`, at less cost.
CREATE VIEW collective_totals AS
SELECT rank, name, backend, calls, total_ns, wait_ns, bytes,
       1e9 * bus_bytes / nullif(moving_ns, 0) AS bus_bytes_per_s
FROM collective_groups
