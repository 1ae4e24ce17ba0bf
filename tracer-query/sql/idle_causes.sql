-- The totals of `gpu_idle`, and with `device` NULL those of `step_causes`, at less cost than either.
-- `share` is of the device's idle time, or of the steps.
CREATE VIEW idle_causes AS
SELECT rank, device, cause, sum(total_ns) AS total_ns,
       CAST(sum(total_ns) AS DOUBLE) / sum(sum(total_ns)) OVER (PARTITION BY rank, device) AS share
FROM cause_totals
GROUP BY rank, device, cause
