-- The sleeps whose place is known, on any thread. A long one is cut about once a second.
CREATE VIEW waits AS
SELECT w.rank, pid, tid, start_ns, dur_ns, source_line, function, model, layer, stack
FROM sites s JOIN stays w ON w.site_id = s.id
WHERE basis = 'asleep'
