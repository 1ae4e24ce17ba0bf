//! Prints where a library would be probed, for checking a new PyTorch or CUDA release.

use std::fs::File;
use std::time::Instant;

use anyhow::{Context, Result};
use tracer_capture::probes::plan::{Brief, Scope, plan};
use tracer_process::job::LibraryKind;

fn main() -> Result<()> {
    let path = std::env::args().nth(1).context("usage: plan LIBRARY")?;
    let kind = LibraryKind::of(path.as_ref()).context("systrace does not probe this library")?;
    let started = Instant::now();
    let plan = plan(
        &File::open(path)?,
        kind,
        &Brief {
            scope: Scope::Everything,
            step_on: None,
        },
    )?;
    eprintln!(
        "planned {} functions in {:?}",
        plan.functions.len(),
        started.elapsed()
    );
    for function in &plan.functions {
        let sites = function.sites.iter().map(|site| {
            let cost = if site.emulated { "" } else { " (stepped)" };
            format!("{:?} {:#x}{cost}", site.action, site.file_offset)
        });
        println!(
            "{:?}: {}",
            function.role,
            sites.collect::<Vec<_>>().join(", ")
        );
    }
    let gaps = plan.gaps.iter().chain(&plan.gaps_without_stubs);
    gaps.for_each(|gap| eprintln!("{gap}"));
    Ok(())
}
