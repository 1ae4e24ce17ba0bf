-- Each device's idle time, in pieces of one cause and one step: what the thread that launched the
-- next work was doing meanwhile. `detail` divides `sync` and `unknown`. See docs/idle.md.
--
-- It runs from the device's first work or the first step to its last work or the last step, within
-- the time that was watched. The pieces of a step add up to its `idle_ns` in `step_breakdown`,
-- unless requests overlap: a piece then counts for only one of them.
CREATE VIEW gpu_idle AS
SELECT rank, device, start_ns, dur_ns, cause, detail, step
FROM cause_pieces
WHERE device IS NOT NULL
