-- Each collective that ended, on the first rank's clock. The calls of one NCCL group are one row.
--
--   instance   The same on every rank that took part. NULL if no counterpart was found.
--   ranks      How many of those the trace has.
--   wait_ns    From its start until the last of them came.
--   late_ns    How long after the median of the others this rank came.
CREATE VIEW collective_waits AS
SELECT rank, name, backend, step, start_ns, dur_ns, bytes, instance, ranks, wait_ns, late_ns,
       1e9 * bus_bytes / nullif(dur_ns - coalesce(wait_ns, 0), 0) AS bus_bytes_per_s
FROM matched_collectives
