//! Reads files in Chrome's trace event format. Each event shows which profiler wrote it.

mod ascend;
mod export;
mod kineto;
mod name_cache;
mod tracks;
mod xla;
pub mod xplane;

use std::path::Path;

use anyhow::{Result, bail};
use rustc_hash::FxHashMap;
use tracer_store::event::{NameId, SpanKind};
use tracer_store::losses::Loss;
use tracer_store::rows::Status;

use self::name_cache::{Name, NameCache};
use self::tracks::{Place, Track, Tracks};
use crate::flaws::Flaws;
use crate::formats::naming;
use crate::json::{self, Event, Nanos, Value, Visitor};
use crate::parsed::{Activity, Host, NO_TIMES, Parsed, Thread};
use crate::refusal::NoTrace;
use crate::stream::Stream;

/// A file with this many spans, and none that is understood, is some other tool's.
const MAX_STRANGE_SPANS: u64 = 2_000_000;
/// Far more than a job has open at once, on all of its threads.
const MAX_BEGUN: usize = 1 << 18;

/// The file is read twice if it names its tracks only after their events.
pub fn read(mut stream: Stream, folder: &Path) -> Result<Parsed> {
    let mut reader = Reader::new(Tracks::default(), folder);
    reader.read(&mut stream)?;
    if reader.tracks.was_told_late {
        reader = Reader::new(reader.tracks.for_second_pass(), folder);
        stream.rewind()?;
        reader.read(&mut stream)?;
    }
    reader.finish()
}

struct Reader {
    parsed: Parsed,
    name_cache: NameCache,
    tracks: Tracks,
    /// The `B` events of each track that have had no `E`. `None` for those that are not stored.
    begun: FxHashMap<(i64, i64), Vec<Option<Host>>>,
    begun_count: usize,
    /// The latest host event of a `B`, on its way to `begun`.
    beginning: Option<Host>,
    /// The millionths of a nanosecond that rounding has taken off kernels' durations.
    kernel_excess: i64,
    strange_spans: u64,
    xla_spans: u64,
    uncategorised: Flaws,
}

/// An event that takes time.
struct Span<'a> {
    event: &'a Event<'a>,
    track: Track,
    /// `None` if the file's are not times.
    times: Option<(i64, i64)>,
    duration: Option<Nanos>,
}

impl Span<'_> {
    fn times(&self) -> (i64, i64) {
        self.times.unwrap_or(NO_TIMES)
    }

    fn is_beginning(&self) -> bool {
        self.event.ph.bare() == b"B"
    }
}

impl Reader {
    fn new(tracks: Tracks, folder: &Path) -> Self {
        Self {
            // Until an event shows another dialect.
            parsed: Parsed::new("pytorch", folder),
            name_cache: NameCache::default(),
            tracks,
            begun: FxHashMap::default(),
            begun_count: 0,
            beginning: None,
            kernel_excess: 0,
            strange_spans: 0,
            xla_spans: 0,
            uncategorised: Flaws::default(),
        }
    }

    fn read(&mut self, stream: &mut Stream<'_>) -> Result<()> {
        json::read(stream, self)?;
        self.note_xla_cap();
        Ok(())
    }

    fn finish(mut self) -> Result<Parsed> {
        if self.parsed.tool == "xla" {
            self.settle_device_steps();
        }
        self.settle_merge();
        let mut open: Vec<_> = self.begun.into_iter().collect();
        open.sort_by_key(|(track, _)| *track);
        for host in open.into_iter().flat_map(|(_, hosts)| hosts).flatten() {
            self.parsed.add_host(host)?;
        }
        // Ascend's are all summaries of other events.
        if self.parsed.tool != "ascend" {
            self.parsed.flaws.append(self.uncategorised);
        }
        for (slot, &rank) in self.tracks.ranks.iter().enumerate() {
            self.parsed.process(slot as u32).rank = Some(rank);
        }
        let has_steps = self.parsed.processes.iter().any(|it| !it.steps.is_empty());
        if self.parsed.len() == 0 && !has_steps && !self.tracks.is_export {
            let flaws = self.parsed.flaws.warnings().map(|it| format!("; {it}"));
            let flaws: String = flaws.collect();
            bail!(NoTrace::new(format!("{NOTHING_KNOWN}{flaws}")));
        }
        Ok(self.parsed)
    }

    fn span(&mut self, event: &Event<'_>, duration: Option<Nanos>) -> Result<()> {
        self.span_at(event, event.ts.micros().map(|it| it.rounded), duration)
    }

    #[inline]
    fn span_at(
        &mut self,
        event: &Event<'_>,
        start: Option<i64>,
        duration: Option<Nanos>,
    ) -> Result<()> {
        let times = || Some((start?, start?.checked_add(duration?.rounded)?));
        let span = &Span {
            event,
            track: self.tracks.of(event),
            times: times(),
            duration,
        };
        let args = &event.args;
        if args.task_type.is_present() || args.connection_id.is_present() {
            self.ascend(span)
        } else if span.track.place != Place::Unknown || args.kernel_details.is_present() {
            self.xla(span)
        } else {
            self.kineto(span)
        }
    }

    fn begin(&mut self, event: &Event<'_>) -> Result<()> {
        let no_time = Nanos {
            rounded: 0,
            excess: 0,
        };
        self.span(event, Some(no_time))?;
        let Track { pid, tid, .. } = self.tracks.of(event);
        if self.begun_count == MAX_BEGUN {
            bail!(
                "more than {MAX_BEGUN} spans have begun and not ended, which is the limit; sort \
                 its events by time, or record the trace again"
            );
        }
        self.begun_count += 1;
        let begun = self.begun.entry((pid, tid)).or_default();
        begun.push(self.beginning.take());
        Ok(())
    }

    fn end(&mut self, event: &Event<'_>) -> Result<()> {
        let Track { pid, tid, .. } = self.tracks.of(event);
        let Some(begun) = self.begun.get_mut(&(pid, tid)).and_then(Vec::pop) else {
            self.parsed.flaws.add(Loss::UnmatchedEnd, 1);
            return Ok(());
        };
        self.begun_count -= 1;
        let Some(mut host) = begun else {
            return Ok(());
        };
        host.end_ns = event.ts.micros().map_or(i64::MIN, |end| end.rounded);
        host.set_activity(match host.activity() {
            Activity::Span(kind, _) => Activity::Span(kind, Status::Ok),
            Activity::Call(class, _) => Activity::Call(class, Status::Ok),
            other => other,
        });
        match naming::step_number(self.parsed.names.get(NameId(host.name))) {
            Some(step) => {
                let times = (host.start_ns, host.end_ns);
                self.parsed.add_step(host.thread.slot, step, times);
                Ok(())
            }
            None => self.parsed.add_host(host),
        }
    }

    fn name(&mut self, span: &Span<'_>) -> Name {
        self.name_cache.get(span.event.name, &mut self.parsed)
    }

    fn thread(&mut self, track: Track) -> Thread {
        self.parsed.thread(track.slot, track.own_pid, track.own_id)
    }

    /// A host span of this kind, with nothing else known of it.
    fn host_span(&mut self, span: &Span<'_>, kind: SpanKind, name: Name) -> Host {
        let activity = Activity::Span(kind, span.status());
        Host::new(activity, self.thread(span.track), name.id, span.times())
    }

    fn add_host(&mut self, span: &Span<'_>, host: Host) -> Result<()> {
        if self.tracks.is_export {
            self.note_step_of_row(span);
        }
        if span.is_beginning() {
            self.beginning = Some(host);
            return Ok(());
        }
        self.parsed.add_host(host)
    }

    /// Carries what rounding takes off over to the next kernel, so that their sum stays exact.
    fn kernel_times(&mut self, span: &Span<'_>) -> (i64, i64) {
        let (start_ns, end_ns) = span.times();
        self.kernel_excess += span.duration.map_or(0, |it| i64::from(it.excess));
        let carry = (self.kernel_excess + 500_000).div_euclid(1_000_000);
        if end_ns <= start_ns {
            return (start_ns, end_ns);
        }
        let carry = carry.clamp(-1, 1);
        self.kernel_excess -= carry * 1_000_000;
        (start_ns, end_ns.saturating_add(carry))
    }

    /// Counts a span that no format accounts for. `kind` says what sets it apart.
    fn skip_unknown(&mut self, kind: Value<'_>, event: &Event<'_>) -> Result<()> {
        let (flaws, example) = match kind.is_present() {
            true => (&mut self.parsed.flaws, kind),
            false => (&mut self.uncategorised, event.name),
        };
        flaws.note(Loss::UnknownEvent, || {
            format!("such as \"{:.60}\"", example.text().0)
        });
        self.strange_spans += 1;
        if self.strange_spans == MAX_STRANGE_SPANS && self.parsed.len() == 0 {
            bail!(NoTrace::new(NOTHING_KNOWN));
        }
        Ok(())
    }
}

const NOTHING_KNOWN: &str = "it holds no operators, calls or kernels of a known profiler";

impl Visitor for Reader {
    #[inline]
    fn event(&mut self, event: &Event<'_>) -> Result<()> {
        match event.ph.bare() {
            b"X" => return self.span(event, event.dur.micros()),
            b"B" => return self.begin(event),
            b"E" => return self.end(event),
            b"i" | b"I" if event.name.bare() == b"[memory]" => return self.allocation(event),
            b"M" => self.tracks.describe(event),
            // Flows repeat what ids say, and counters and marks have no table.
            _ => {}
        }
        Ok(())
    }

    fn member(&mut self, key: &[u8], value: Value<'_>) -> Result<()> {
        match key {
            b"metadata" => self.export_metadata(value),
            _ if self.tracks.is_export && key.starts_with(b"rows ") => self.export_rows(value)?,
            _ => self.kineto_member(key, value),
        }
        Ok(())
    }

    fn flaws(&mut self) -> &mut Flaws {
        &mut self.parsed.flaws
    }
}
