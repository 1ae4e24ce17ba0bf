//! The view `critical_path`. It streams, a window at a time, as it has several rows for each kernel.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::stats::Precision;
use futures::stream::{self, StreamExt, TryStreamExt};

use super::job::{Member, length};
use super::pieces::path;
use super::window::{RankWindow, Window};
use crate::lazy_table::{LazyTable, OnlyRanks};
use crate::parts::Snapshot;
use crate::passes::pace::Paces;
use crate::passes::rows::{Layout, Rows};

const LAYOUT: Layout = Layout::view(
    "critical_path",
    "step start_ns dur_ns on_rank kind name cause detail device stream op_id layer source_line",
);
/// About how many stored rows a window has.
const WINDOW_ROWS: usize = 400_000;
/// A path goes back through the work that the host has queued, which is at most this much.
const QUEUED_ROWS: usize = 8192;

pub(in crate::passes) fn table(trace: &Snapshot, paces: &Arc<Paces>) -> (&'static str, LazyTable) {
    let (trace, paces) = (trace.clone(), Arc::clone(paces));
    let rows = move |wanted: &OnlyRanks, _: &SchemaRef| {
        let mut members = Member::all(&trace, &paces)?;
        members.retain(|it| wanted.has(it.rank.rank) || it.meetings.late_ns().is_some());
        let (windows, wanted) = (windows(&members), wanted.clone());
        let batches = stream::iter(windows).then(move |steps| {
            let batches = batches(&members, &steps, &wanted);
            async {
                // So that a query can be stopped between two windows.
                tokio::task::yield_now().await;
                anyhow::Ok(stream::iter(batches?).map(Ok))
            }
        });
        Ok(batches.try_flatten().boxed())
    };
    let table = LazyTable {
        schema: LAYOUT.schema(),
        table_type: LAYOUT.table_type,
        expected_rows: Precision::Absent,
        rows: Arc::new(rows),
    };
    (LAYOUT.name, table)
}

/// For each window, the places of each member's steps. They are taken in order of time.
fn windows(members: &[Member]) -> Vec<Vec<Range<usize>>> {
    let sizes = Vec::from_iter(members.iter().map(Member::rows_per_step));
    let steps = members.iter().enumerate().flat_map(|(member, it)| {
        (0..it.steps.len()).map(move |place| (it.middle_ns(place), member))
    });
    let mut steps = Vec::from_iter(steps);
    steps.sort_unstable();
    let most = WINDOW_ROWS.max(sizes.iter().sum());
    let (mut windows, mut rows) = (vec![vec![0..0; members.len()]], 0);
    for (_, member) in steps {
        let last = windows.len() - 1;
        let (own, is_crowded) = (&windows[last][member], &members[member].is_crowded);
        if rows >= most || !own.is_empty() && (is_crowded[own.start] || is_crowded[own.end]) {
            windows.push(windows[last].iter().map(|it| it.end..it.end).collect());
            rows = 0;
        }
        let last = windows.len() - 1;
        windows[last][member].end += 1;
        rows += sizes[member];
    }
    windows
}

fn batches(
    members: &[Member],
    steps: &[Range<usize>],
    wanted: &OnlyRanks,
) -> Result<Vec<RecordBatch>> {
    let own = members.iter().zip(steps).filter(|it| !it.1.is_empty());
    let window = Window::read(own.clone().map(|(member, places)| {
        let lead = QUEUED_ROWS.div_ceil(member.rows_per_step());
        let wanted = places.start.saturating_sub(lead)..places.end + 1;
        (member, member.around(places, wanted))
    }))?;
    let ranks = window.ranks.iter().enumerate().zip(own.map(|it| it.1));
    let batch = |((rank, own), places): ((usize, &RankWindow<'_>), &Range<usize>)| {
        let (mut rows, member) = (Rows::new(&LAYOUT), own.slice.member);
        for place in places.clone() {
            for piece in path(&window, rank, place - own.slice.steps.start) {
                let slice = &window.ranks[piece.rank].slice;
                let work = piece.work.map(|it| &slice.work[it as usize]);
                let (cause, detail) = piece.cause.map(|it| it.names()).unzip();
                let (layer, line) = slice.place(piece.op);
                rows.integers([
                    member.steps[place].step,
                    piece.times.start,
                    length(&piece.times),
                ])
                .integers([i64::from(slice.rank.rank)])
                .text(piece.kind)
                .text(piece.name)
                .text(cause)
                .text(detail.flatten())
                .integers([work.and_then(|it| it.device), work.and_then(|it| it.stream)])
                .integers([piece.op.map(|it| slice.ops[it as usize].id)])
                .text(layer.map(|it| &*it.name))
                .text(line);
            }
        }
        rows.finish(member.rank.rank)
    };
    ranks
        .filter(|it| wanted.has(it.0.1.slice.rank.rank))
        .map(batch)
        .collect()
}
