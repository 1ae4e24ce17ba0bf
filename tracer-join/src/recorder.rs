//! A live capture: events in, a growing trace out.

use std::sync::Arc;
use std::time::Duration;

use tracer_store::collectives::Call;
use tracer_store::coverage::{Coverage, NEVER};
use tracer_store::event::{Allocation, DeviceEvent, HostEvent, Input, SpanToken, Tid};
use tracer_store::exit::Exit;
use tracer_store::lockstep::Anchors;
use tracer_store::losses::Loss;
use tracer_store::names::Names;
use tracer_store::rows::NamedSink;
use tracer_store::sites::{Site, SiteId};
use tracer_store::system::SystemEvent;
use tracer_store::writer::{Attempt, Place, ROW_BYTES, SAVED, Writer};
use tracer_store::{Error, Folder, InflationRow, Process, Progress, Source, Tier};

use crate::flight::{Flight, Incident, Trigger};
use crate::live::{Glance, Live};
use crate::steps::CallStack;
use crate::stream::{Inference, Join, Selection, SourceEvent};

/// How often rows become visible to readers, and safe from the tracer's death.
const ROLL_NS: u64 = 2_000_000_000;
/// Rows that the join holds for longer are drafted, so that a kill costs at most these two times.
const DRAFT_NS: i64 = 2_000_000_000;

/// Joins one process's events and writes them as a trace, in bounded memory.
///
/// Dropped without [`Self::finish`], it leaves a trace that opens and lacks its last seconds.
pub struct Recorder {
    join: Join,
    inference: Option<Inference>,
    outlet: Outlet,
    /// The watermark at the last roll, or `None` when there is news that should not wait.
    rolled_ns: Option<i64>,
    is_tentative: bool,
    flight: Option<Flight>,
    /// What the flight recorder has to tell the user.
    news: Vec<String>,
}

enum Outlet {
    Files(Box<Writer>),
    Live(Box<Live>),
}

impl Outlet {
    fn names(&mut self) -> &mut Names {
        match self {
            Self::Files(writer) => writer.names(),
            Self::Live(live) => &mut live.names,
        }
    }

    fn lost(&mut self, loss: Loss, count: u64) {
        match self {
            Self::Files(writer) => writer.lost(loss, count),
            Self::Live(live) => live.progress.lost = live.progress.lost.saturating_add(count),
        }
    }
}

impl Recorder {
    /// Records for a trace that others write too, whose registry says when it is complete.
    /// The rows are part of it from when [`Self::move_to`] gives them a place.
    pub fn aside(dir: Arc<Folder>, process: Process, tag: String) -> Result<Recorder, Error> {
        let writer = Writer::aside(dir, process, tag)?;
        Ok(Self::to(Outlet::Files(Box::new(writer))))
    }

    /// Gives all of its rows, earlier ones too, to a rank, or takes them out of the trace.
    pub fn move_to(&mut self, place: Option<Place>) -> Result<(), Error> {
        self.rolled_ns = None;
        match &mut self.outlet {
            Outlet::Files(writer) => writer.move_to(place, &self.join.coverage),
            Outlet::Live(_) => Ok(()),
        }
    }

    /// Notes that the process is one of this many.
    pub fn in_group_of(&mut self, size: u32) {
        if let Outlet::Files(writer) = &mut self.outlet {
            writer.in_group_of(size);
        }
    }

    /// Keeps a selection of steps from being applied until [`Self::shift_steps`].
    pub fn await_shift(&mut self) {
        self.join.await_shift();
    }

    /// Adds `shift` to the number of every step, earlier ones too, in place of an earlier shift.
    pub fn shift_steps(&mut self, shift: i64) -> Result<(), Error> {
        self.join.shift_steps(shift);
        match &mut self.outlet {
            Outlet::Files(writer) => writer.shift_steps(shift, &self.join.coverage),
            Outlet::Live(_) => Ok(()),
        }
    }

    /// When each of the latest steps' collectives ended.
    pub fn meetings(&self) -> Anchors {
        match &self.outlet {
            Outlet::Files(writer) => writer.meetings.clone(),
            Outlet::Live(_) => Anchors::default(),
        }
    }

    /// When each of the latest steps began.
    pub fn starts(&self) -> Anchors {
        match &self.outlet {
            Outlet::Files(writer) => writer.starts.clone(),
            Outlet::Live(_) => Anchors::default(),
        }
    }

    /// Keeps rows off the disk for as long as the process may turn out to be of no interest.
    pub fn set_tentative(&mut self, is_tentative: bool) {
        self.is_tentative = is_tentative;
    }

    /// Writes nothing. Call [`Self::glance`] every second or so, which also forgets old rows.
    pub fn live() -> Recorder {
        let mut recorder = Self::to(Outlet::Live(Box::default()));
        recorder.join.hurry_steps();
        recorder
    }

    pub fn is_live(&self) -> bool {
        matches!(self.outlet, Outlet::Live(_))
    }

    fn to(outlet: Outlet) -> Recorder {
        Recorder {
            join: Join::default(),
            inference: None,
            outlet,
            rolled_ns: None,
            is_tentative: false,
            flight: None,
            news: Vec::new(),
        }
    }

    /// The last few seconds, from a recorder that was made by [`Self::live`].
    pub fn glance(&mut self) -> Option<Glance> {
        let (now_ns, settled_ns) = self.join.settled();
        match &mut self.outlet {
            Outlet::Files(_) => None,
            Outlet::Live(live) => live.glance(&self.join.coverage, now_ns, settled_ns),
        }
    }

    /// The table that the names in events must come from.
    pub fn names(&mut self) -> &mut Names {
        self.outlet.names()
    }

    /// Keeps only some of the rows. Call it before [`Self::begin`].
    pub fn select(&mut self, selection: Selection) {
        self.inference = matches!(selection, Selection::WholeSteps).then(Inference::default);
        self.join.select(selection);
    }

    /// Takes steps from the spans or the Python function with this name, and from nothing else.
    pub fn step_on(&mut self, name: &str) {
        self.join.step_on(name);
    }

    /// Looks for no steps in operators or calls, as those are to be recorded only now and then.
    pub fn only_marked_steps(&mut self) {
        self.join.only_marked_steps();
    }

    /// The Python stack of the span that has just opened.
    pub fn stack(&mut self, tid: Tid, stack: &Arc<CallStack>) {
        self.join.stack(tid, stack);
    }

    /// Whether the spans given to [`Self::host`] tell of steps, as they do by default.
    pub fn steps_from_spans(&mut self, from_spans: bool) {
        self.join.steps_from_spans(from_spans);
    }

    /// Drops the oldest parts, to leave about the last `duration` and at most `max_bytes`.
    pub fn keep(&mut self, duration: Duration, max_bytes: u64) {
        if let Outlet::Files(writer) = &mut self.outlet {
            writer.keep(duration, max_bytes);
        }
    }

    /// Saves the windows around slow steps, hangs and deaths from what [`Self::keep`] drops.
    pub fn save_incidents(&mut self) {
        self.flight = Some(Flight::default());
    }

    /// Saves the last seconds, as the user has asked for the `count`th time.
    pub fn save_now(&mut self, count: u64, now_ns: i64) {
        (self.flight.iter_mut()).for_each(|it| it.trigger(Trigger::Signal(count), now_ns));
    }

    /// Sentences on the windows that have been saved since the last call.
    pub fn take_news(&mut self) -> Vec<String> {
        std::mem::take(&mut self.news)
    }

    /// Notes how the process ended.
    pub fn exited(&mut self, exit: Exit, time_ns: i64) {
        if let Outlet::Files(writer) = &mut self.outlet {
            writer.exit = exit;
        }
        if let Some(flight) = self.flight.as_mut().filter(|_| exit.is_death()) {
            flight.trigger(Trigger::Death, time_ns);
        }
    }

    pub fn site(&mut self, site: Site) -> Option<SiteId> {
        match &mut self.outlet {
            Outlet::Files(writer) => writer.site(site),
            Outlet::Live(live) => {
                live.site(&site);
                None
            }
        }
    }

    /// The site of a thread's innermost span.
    pub fn site_of(&self, tid: Tid) -> Option<SiteId> {
        self.join.site_of(tid)
    }

    pub fn source(&mut self, tid: Tid, time_ns: i64, event: SourceEvent) {
        self.join.source(tid, time_ns, event);
    }

    /// From `time_ns` on, `source` reports all that it should.
    pub fn source_live(&mut self, source: Source, time_ns: i64) {
        self.join.coverage.source_live(source, time_ns);
    }

    pub fn source_ended(&mut self, source: Source, time_ns: i64) {
        self.join.coverage.source_ended(source, time_ns);
    }

    /// From `time_ns` on, operators and steps come from `tier`.
    pub fn served_by(&mut self, tier: Tier, time_ns: i64) {
        self.join.coverage.served_by(tier, time_ns);
    }

    /// Says why `source` is missing or reduced, and how to get it. Notes accumulate.
    pub fn source_note(&mut self, source: Source, note: &str) {
        self.join.coverage.source_note(source, note);
    }

    /// Opens the window. Call it before giving any event from inside the window.
    pub fn begin(&mut self, time_ns: i64) {
        self.join.coverage.begin(time_ns);
        self.rolled_ns = None;
    }

    /// Closes the window, at or after the last watermark. Events may still come.
    pub fn end(&mut self, time_ns: i64) {
        self.join.coverage.end(time_ns);
    }

    pub fn host(&mut self, event: HostEvent) {
        self.join.host(event, self.outlet.names());
    }

    /// The start or the end of a span that only tells of steps, and makes no row.
    pub fn step_event(&mut self, event: HostEvent) {
        self.join.step_event(event, self.outlet.names());
    }

    /// The arguments of the span that has just opened.
    pub fn inputs(&mut self, tid: Tid, token: SpanToken, inputs: &[Input]) {
        self.join.inputs(tid, token, inputs, self.outlet.names());
    }

    /// Comes in order with its thread's host events.
    pub fn allocation(&mut self, allocation: Allocation) {
        self.join.allocation(allocation);
    }

    /// Give it within a second of its end. A stretch may reach outside the window, and is cut to it.
    pub fn system(&mut self, event: SystemEvent) {
        self.join.system(event);
    }

    /// Give one of NCCL's calls before the record of its kernel.
    pub fn collective(&mut self, call: Call) {
        self.join.collective(call);
    }

    /// Stores what the capture measured of its own cost.
    pub fn inflation(&mut self, rows: Vec<InflationRow>) {
        if let Outlet::Files(writer) = &mut self.outlet {
            rows.into_iter().for_each(|row| writer.inflation(row));
        }
    }

    pub fn device(&mut self, event: DeviceEvent) {
        match event {
            DeviceEvent::Api(call) => self.join.api(call),
            DeviceEvent::Kernel(kernel) => self.join.kernel(kernel, self.outlet.names()),
            DeviceEvent::Copy(transfer) => self.join.copy(transfer),
            DeviceEvent::Captured(node) => self.join.captured(node),
            DeviceEvent::Device(device) => match &mut self.outlet {
                Outlet::Files(writer) => writer.device(device),
                Outlet::Live(live) => live.device(device),
            },
        }
    }

    /// Counts what was lost before it reached the recorder.
    pub fn lost(&mut self, loss: Loss, count: u64) {
        self.outlet.lost(loss, count);
    }

    /// Joins and writes what it can, given that every host event before the watermark has come.
    ///
    /// The watermark is also the recorder's clock, so it must move while the job is idle. Call
    /// this every 10 ms or so, and at least once in 65,536 events.
    pub fn advance(&mut self, host_watermark_ns: i64) -> Result<(), Error> {
        match (&mut self.outlet, &mut self.inference) {
            (Outlet::Live(live), _) => self.join.advance(host_watermark_ns, &mut **live),
            (Outlet::Files(writer), None) => self.join.advance(host_watermark_ns, &mut **writer),
            (Outlet::Files(writer), Some(inference)) => {
                self.join
                    .advance(host_watermark_ns, &mut inference.before(&mut **writer));
                inference.advance(host_watermark_ns, &mut **writer);
            }
        }
        self.pass_on_losses();
        let due = |rolled_ns| host_watermark_ns.abs_diff(rolled_ns) >= ROLL_NS;
        if let Outlet::Files(writer) = &mut self.outlet
            && (!self.is_tentative && !writer.is_aside() && self.rolled_ns.is_none_or(due)
                || writer.is_full())
        {
            self.rolled_ns = Some(host_watermark_ns);
            let (join, inference) = (&self.join, &self.inference);
            if let Some(flight) = &mut self.flight {
                flight.is_in_request = join.has_open_step();
                watch(flight, writer, host_watermark_ns);
            }
            writer.roll_and_draft(&join.coverage, |drafts| {
                let is_due = join.oldest_held_ns() < host_watermark_ns - DRAFT_NS
                    || inference.as_ref().is_some_and(|it| it.held() > 0);
                if is_due && !drafts.is_aside() {
                    release_all(&mut join.clone(), inference.clone().as_mut(), drafts);
                }
            })?;
            let due = self
                .flight
                .iter_mut()
                .flat_map(|it| it.take_due(host_watermark_ns));
            self.news
                .extend(due.filter_map(|it| save(it, writer, &join.coverage)));
        }
        Ok(())
    }

    /// What has been joined so far. Calls and kernels trail the job by a second or so.
    pub fn progress(&self) -> Progress {
        let mut progress = match &self.outlet {
            Outlet::Files(writer) => writer.progress(),
            Outlet::Live(live) => return live.progress,
        };
        let kernels = self.inference.as_ref().map_or(0, Inference::held);
        progress.kernels += kernels as u64;
        progress.pending_bytes += ((self.join.held_rows() + kernels) * ROW_BYTES) as u64;
        progress
    }

    /// What was left of the trace's disk after the last write, if that is known.
    pub fn free_bytes(&self) -> Option<u64> {
        match &self.outlet {
            Outlet::Files(writer) => writer.free_bytes(),
            Outlet::Live(_) => None,
        }
    }

    /// Writes all that is left.
    pub fn finish(self) -> Result<Progress, Error> {
        Ok(self.finish_attempt(drop)?.0)
    }

    /// As [`Self::finish`]. Also gives the attempt of a process that takes this one's place.
    /// `say` is given the last of [`Self::take_news`].
    pub fn finish_attempt(mut self, say: impl FnMut(String)) -> Result<(Progress, Attempt), Error> {
        let mut writer = match self.outlet {
            Outlet::Files(writer) => *writer,
            Outlet::Live(live) => return Ok((live.progress, Attempt::default())),
        };
        release_all(&mut self.join, self.inference.as_mut(), &mut writer);
        if let Some(flight) = &mut self.flight {
            let coverage = &self.join.coverage;
            watch(flight, &mut writer, coverage.end_ns().unwrap_or(0));
            writer.roll(coverage)?;
            let due = flight.take_due(NEVER).into_iter();
            self.news
                .extend(due.filter_map(|it| save(it, &mut writer, coverage)));
            writer.hold_from(None);
        }
        self.news.into_iter().for_each(say);
        let next = writer.next_attempt();
        Ok((writer.finish_rank(&self.join.coverage)?, next))
    }

    /// Removes what it has written, for a capture that never began.
    pub fn discard(self) {
        if let Outlet::Files(writer) = self.outlet {
            writer.discard();
        }
    }

    fn pass_on_losses(&mut self) {
        for (loss, count) in self.join.take_losses().iter() {
            self.outlet.lost(loss, count);
        }
    }
}

fn watch(flight: &mut Flight, writer: &mut Writer, now_ns: i64) {
    let Progress {
        ops,
        kernels,
        steps,
        ..
    } = writer.progress();
    flight.watch(
        writer.latest_steps(),
        [steps, ops + kernels + steps],
        now_ns,
    );
    writer.hold_from(flight.needs_from_ns());
}

/// Returns what to tell the user. A window that cannot be saved does not end the capture.
fn save(incident: Incident, writer: &mut Writer, coverage: &Coverage) -> Option<String> {
    let (name, what) = match incident.trigger {
        _ if writer.is_aside() => return None,
        Trigger::SlowStep(step) => {
            let (step, ms) = (writer.step_number(step)?, incident.weight / 1_000_000);
            (format!("step-{step}"), format!("step {step} took {ms} ms"))
        }
        Trigger::Hang(step) => {
            let step = writer.step_number(step)?;
            (
                format!("hang-after-step-{step}"),
                format!("the job has stood still since step {step}"),
            )
        }
        Trigger::Signal(count) => (format!("signal-{count}"), "SIGUSR1 came".to_owned()),
        Trigger::Death => ("death".to_owned(), "the job has died".to_owned()),
    };
    match writer.save(&name, (incident.times, incident.weight), coverage) {
        Ok(Some(removed)) => {
            let removed = removed
                .iter()
                .map(|it| format!("; {it} has made room for it"));
            Some(format!(
                "{what}: saved as {SAVED}/{name} in the trace{}",
                String::from_iter(removed)
            ))
        }
        Ok(None) => Some(format!(
            "warning: {what}, but there is no room to save that: raise --max-size"
        )),
        Err(error) => Some(format!("warning: {what}, but that was not saved: {error}")),
    }
}

fn release_all(join: &mut Join, inference: Option<&mut Inference>, writer: &mut Writer) {
    match inference {
        None => join.finish(writer),
        Some(inference) => {
            join.finish(&mut inference.before(writer));
            inference.finish(writer);
        }
    }
    for (loss, count) in join.take_losses().iter() {
        writer.lost(loss, count);
    }
}
