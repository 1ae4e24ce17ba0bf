//! Folded stacks, from which flamegraph.pl, inferno and speedscope draw flame graphs.

use std::io::Write;

use anyhow::{Result, bail};
use tracer_query::parts::{self, Placement};
use tracer_query::passes::flames::{self, Flames};
use tracer_query::text::printable;
use tracer_store::Table;

use crate::options::{ExportStats, Weight};
use crate::plan::Plan;
use crate::timeline::Timeline;

/// A line is a stack and its nanoseconds, summed over the selected ranks.
pub(crate) fn write(
    timeline: &Timeline,
    plan: &Plan,
    weight: Weight,
    out: &mut dyn Write,
) -> Result<ExportStats> {
    let (tables, lacking) = match weight {
        Weight::Cpu => (
            &[Table::Samples][..],
            "sampled stacks: record with --stacks, or draw the device's time with --weight gpu",
        ),
        Weight::Gpu => (
            &[Table::Kernels, Table::Copies][..],
            "kernels or copies: draw the host's time with --weight cpu",
        ),
    };
    let fold = match weight {
        Weight::Cpu => flames::of_cpu,
        Weight::Gpu => flames::of_gpu,
    };
    let mut all = Flames::new();
    for rank in &plan.ranks {
        let offsets = timeline.clocks.offsets(rank.rank);
        let keeps = |row: &Placement| {
            let [start_ns, end_ns] =
                [row.start_ns, row.end_ns].map(|ns| offsets.map_or(ns, |it| it.correct(ns)));
            rank.filter.keeps(&Placement {
                start_ns,
                end_ns,
                ..*row
            })
        };
        for (stack, ns) in fold(&timeline.trace, rank.rank, &keeps)? {
            *all.entry(stack).or_default() += ns;
        }
    }
    if all.is_empty() {
        match parts::row_groups(&timeline.trace, tables, "step")?.is_empty() {
            true => bail!("the trace has no {lacking}"),
            false => bail!("the selection has no time to draw: widen it"),
        }
    }
    for (stack, ns) in &all {
        let stack = if stack.is_empty() { "[unknown]" } else { stack };
        writeln!(out, "{} {ns}", printable(stack))?;
    }
    Ok(ExportStats {
        events: all.len() as u64,
        ..ExportStats::default()
    })
}
