-- With --stacks: the likely source of each kernel whose launch has one. See `op_sources`.
CREATE VIEW kernel_sources AS
SELECT k.rank, k.id, k.name, k.step, k.start_ns, k.dur_ns, source_line, module, stack, basis, samples
FROM sampled_sources s JOIN kernels k ON k.call_id = s.id
