//! Each step's time at the job's pace, beside the host's own.

use anyhow::Result;
use datafusion::arrow::array::RecordBatch;

use super::pace::{self, Paces};
use super::pass::Pass;
use super::rank::Rank;
use super::rows::{Layout, Rows};

pub(super) static PASS: Pass = Pass {
    reads: pace::READS,
    makes: &[Layout::table("step_paces", "step dur_ns host_ns probed")],
    run,
};

fn run(rank: &Rank, paces: &Paces) -> Result<Vec<RecordBatch>> {
    let mut rows = Rows::new(&PASS.makes[0]);
    for it in paces.of(rank)?.iter() {
        rows.integers([
            it.step,
            it.span.end - it.span.start,
            it.host_ns,
            it.probed.into(),
        ]);
    }
    Ok(vec![rows.finish(rank.rank)?])
}
