-- Device time by kernel name.
CREATE VIEW kernel_totals AS
SELECT rank, name, count(*) AS calls, sum(dur_ns) AS total_ns, max(dur_ns) AS max_ns
FROM kernels
GROUP BY rank, name
