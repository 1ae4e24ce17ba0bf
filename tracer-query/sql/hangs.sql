-- Empty unless a collective hangs. Then a row for each rank that is stuck in one, and for each that
-- has not entered the first of those. Of the latter:
--
--   state        That of its first thread meanwhile, or `gone` if it or its capture had ended.
--   op           The innermost span that is open.
--   source_line  With --stacks, where it runs.
CREATE VIEW hangs AS
SELECT rank, entered = 1 AS entered, name, sequence, group_size, since_ns, waited_ns, state, op,
       source_line
FROM hung_ranks
