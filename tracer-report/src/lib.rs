//! A trace's facts as verdicts, text, pages and diffs.
//!
//! `gather` fills the [`facts`] from the views, and is all that reads the trace for a report. The
//! [`verdict`] is a pure function of those. `overview` and `tables` word them, and `text` and `html`
//! lay that out. The [`Summary`] of a capture shows the few facts that need little memory.
//! [`kernels`] says what limits each kernel, from Nsight Compute's metrics.

mod caveats;
mod diff;
pub mod facts;
mod gather;
mod glance;
mod html;
pub mod kernels;
mod overview;
mod summary;
mod tables;
mod text;
pub mod verdict;

use std::fmt::Display;
use std::io::Write;

use anyhow::Result;
use serde::Serialize;
use tracer_query::text::write_inert_json;

pub use self::caveats::{INCOMPLETE, caveats};
pub use self::diff::{Diff, DiffPage, Gate, GateOutcome, KernelDiff};
pub use self::facts::Report;
pub use self::gather::Request;
pub use self::glance::GlancePage;
pub use self::summary::Summary;
use self::verdict::Verdict;

impl Report {
    /// A page for a terminal, which opens with the verdict.
    pub fn text(&self) -> impl Display {
        text::Text(self)
    }

    /// One object: `verdict`, then the report's own fields.
    pub fn write_json(&self, out: &mut impl Write) -> Result<()> {
        #[derive(Serialize)]
        struct Whole<'a> {
            verdict: Verdict,
            #[serde(flatten)]
            report: &'a Report,
        }
        let whole = Whole {
            verdict: Verdict::of(self),
            report: self,
        };
        write_json(&whole, out)
    }

    /// One self-contained web page, headed by `name`.
    pub fn html(&self, name: &str) -> String {
        html::page(self, name).into_string()
    }
}

fn write_json(value: &impl Serialize, out: &mut impl Write) -> Result<()> {
    let json = serde_json::to_string_pretty(value)? + "\n";
    Ok(write_inert_json(&json, out)?)
}
