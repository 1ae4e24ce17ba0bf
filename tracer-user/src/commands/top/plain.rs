//! `top` without a terminal: a few lines for each glance.

use std::io::{self, Write};

use anyhow::Result;
use tracer_capture::{Sight, Viewer};
use tracer_report::GlancePage;

const KERNEL_COLUMNS: usize = 60;
const MOST_KERNELS: usize = 5;

pub struct Plain;

impl Viewer for Plain {
    fn show(&mut self, sight: Sight) -> Result<()> {
        let Some(glance) = sight.glance else {
            return Ok(());
        };
        let page = GlancePage::of(&glance, sight.untraced_step_ns, KERNEL_COLUMNS);
        let mut out = io::stdout().lock();
        for (label, text) in &page.facts {
            writeln!(out, "{label:7}{text}")?;
        }
        let causes = page
            .causes
            .iter()
            .map(|[it, share, _]| format!("{it} {share}"));
        let causes = causes.collect::<Vec<_>>().join(", ");
        if !causes.is_empty() {
            writeln!(out, "{}: {causes}", page.cause_title)?;
        }
        for [name, share, ..] in page.kernels.iter().take(MOST_KERNELS) {
            writeln!(out, "{share:>7}  {name}")?;
        }
        if glance.lost > 0 {
            writeln!(out, "! {}", page.notes[0])?;
        }
        Ok(writeln!(out)?)
    }
}
