//! Passes the rows of a plan to a writer: rank by rank, in order of start.

use std::io::Write;
use std::ops::ControlFlow;

use anyhow::Result;
use tracer_query::parts::InStartOrder;
use tracer_store::Table;

use crate::args::Arg;
use crate::chrome::Chrome;
use crate::memory::Allocations;
use crate::options::{ExportFormat, ExportOptions, ExportStats};
use crate::perfetto::Perfetto;
use crate::plan::{Plan, RankPlan};
use crate::slices::Slices;
use crate::timeline::Timeline;
use crate::tracks::Tracks;
use crate::writer::Writer;
use crate::{counters, coverage, listed};

/// How far an export has come.
#[derive(Default)]
pub(crate) struct Progress {
    pub(crate) stats: ExportStats,
    pub(crate) bytes: u64,
    /// The start of the first slice that is no step.
    pub(crate) first: Option<i64>,
    /// The step of the first such slice that has one.
    pub(crate) first_step: Option<i64>,
}

/// Called once, when the file passes the browser's limit. It says whether to go on.
type OnLimit<'a> = &'a mut dyn FnMut(&Progress) -> Result<ControlFlow<()>>;

struct Stream<'a> {
    writer: Box<dyn Writer + 'a>,
    tracks: Tracks<'a>,
    progress: Progress,
    limit: u64,
    on_limit: OnLimit<'a>,
    stopped: bool,
}

pub(crate) fn write<'a>(
    timeline: &'a Timeline,
    plan: &Plan,
    options: &ExportOptions,
    out: &'a mut dyn Write,
    on_limit: OnLimit<'a>,
) -> Result<Progress> {
    let header = &timeline.header;
    let mut metadata = header.metadata.clone();
    if plan.selection != Default::default() {
        metadata["selection"] = plan.selection.to_string().into();
        coverage::narrow(&mut metadata, plan)?;
    }
    let writer: Box<dyn Writer> = match options.format {
        ExportFormat::Chrome => {
            let base_ns = plan.first_ns.unwrap_or(0);
            metadata["lists_rows"] = true.into();
            let mut chrome = Chrome::begin(out, header, metadata, base_ns)?;
            listed::read(timeline, plan, |rows| Ok(chrome.list(rows)?))?;
            Box::new(chrome.with_events())
        }
        ExportFormat::Perfetto => Box::new(Perfetto::begin(out, header, &metadata)),
    };
    let mut stream = Stream {
        writer,
        tracks: Tracks::new(timeline),
        progress: Progress::default(),
        limit: options.browser_limit,
        on_limit,
        stopped: false,
    };
    for rank in &plan.ranks {
        stream.rank(rank)?;
        if stream.stopped {
            return Ok(stream.progress);
        }
        counters::read(timeline, rank, plan.first_ns.unwrap_or(0), |reading| {
            let writer = &mut *stream.writer;
            let pid = stream.tracks.pid_of(rank.rank, reading.device, writer)?;
            Ok(writer.counter(pid, reading)?)
        })?;
    }
    stream.progress.stats.arrows = stream.writer.finish()?;
    stream.measure()?;
    Ok(stream.progress)
}

impl Stream<'_> {
    fn rank(&mut self, plan: &RankPlan) -> Result<()> {
        self.writer.begin_rank(&plan.groups)?;
        self.tracks.begin_rank(!plan.memory.is_empty());
        let mut rows = InStartOrder::<Slices>::new(plan.groups.iter().cloned());
        let mut allocations = Allocations::new(&plan.memory, &plan.filter);
        while !self.stopped
            && let Some((slices, row)) = rows.next_row()?
        {
            let Some(mut slice) = slices.get(row) else {
                self.progress.stats.left_out += 1;
                continue;
            };
            let placement = slices.placement(row, &slice);
            if !plan.filter.keeps(&placement) {
                continue;
            }
            self.allocations(plan.rank, &mut allocations, slice.start_ns)?;

            let mut args = slices.args.of(row);
            let whole = (slice.start_ns, slice.end_ns);
            plan.filter.cut(&mut slice);
            if whole != (slice.start_ns, slice.end_ns) {
                self.progress.stats.cut += 1;
                let whole_ns = whole.1.map(|end_ns| Arg::Integer(end_ns - whole.0));
                args.push(("cut from (ns)", whole_ns.unwrap_or(Arg::Text("unknown"))));
            }
            let track = self.tracks.place(plan.rank, &slice, &mut *self.writer)?;
            self.writer.slice(track, &slice, &args)?;

            self.progress.stats.events += 1;
            if placement.table != Table::Steps && whole.0 == slice.start_ns {
                self.progress.first.get_or_insert(placement.start_ns);
                self.progress.first_step = self.progress.first_step.or(placement.step);
            }
            self.measure()?;
        }
        self.allocations(plan.rank, &mut allocations, i64::MAX)
    }

    fn allocations(&mut self, rank: i32, all: &mut Allocations<'_>, end_ns: i64) -> Result<()> {
        while !self.stopped
            && let Some(allocation) = all.next_before(end_ns)?
        {
            let writer = &mut *self.writer;
            let track = self.tracks.of_allocation(rank, allocation.op_id, writer)?;
            let pid = self.tracks.pid_of(rank, allocation.device, writer)?;
            writer.allocation(track, pid, &allocation)?;
            self.progress.stats.allocations += 1;
            self.measure()?;
        }
        Ok(())
    }

    fn measure(&mut self) -> Result<()> {
        self.progress.bytes = self.writer.bytes();
        if self.progress.bytes > self.limit {
            self.limit = u64::MAX;
            self.stopped = (self.on_limit)(&self.progress)?.is_break();
        }
        Ok(())
    }
}
