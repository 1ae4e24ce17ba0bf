-- With --stacks: the likely source of each op that has one. It is sampled, and so no certainty.
--
--   basis    `sampled` if samples fell in the op, or in the outermost op around it. Otherwise
--            `sampled in other steps`: they fell in the op at the same place of another step.
--   samples  How many of those showed this stack.
CREATE VIEW op_sources AS
SELECT o.rank, o.id, o.name, o.step, o.start_ns, o.dur_ns, source_line, module, stack, basis, samples
FROM sampled_sources s JOIN ops o ON o.id = s.id
