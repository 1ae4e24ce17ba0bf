//! Chrome's trace event format, spelt as PyTorch's own profiler (Kineto) does: a JSON object whose
//! last member lists the events, one a line.

mod arrows;

use std::fmt;
use std::io::{self, Write};

use anyhow::Result;
use serde::de::IgnoredAny;
use serde_json::Value;
use tracer_query::parts::RowGroup;

use self::arrows::{Arrows, End};
use crate::args::{Arg, ArgList};
use crate::counters::Reading;
use crate::memory::Allocation;
use crate::slices::{Link, Slice};
use crate::timeline::Header;
use crate::writer::{Output, Track, Writer};

pub(crate) struct Chrome<'a> {
    events: Events<'a>,
    arrows: Arrows,
    lists: u64,
}

struct Events<'a> {
    out: Output<'a>,
    base_ns: i64,
    is_empty: bool,
    arrows: u64,
}

impl<'a> Chrome<'a> {
    /// No event may start before `base_ns`.
    pub(crate) fn begin(
        out: &'a mut dyn Write,
        header: &Header,
        metadata: Value,
        base_ns: i64,
    ) -> io::Result<Self> {
        let mut out = Output::new(out);
        let head = &mut out.pending;
        writeln!(head, "{{\n\"schemaVersion\":1,")?;
        if let Some(rank) = header.rank {
            // HolisticTraceAnalysis finds the rank by a pattern that needs the space.
            writeln!(head, r#""distributedInfo":{{"rank": {rank}}},"#)?;
        }
        writeln!(head, r#""displayTimeUnit":"ns","#)?;
        let devices = json(header.devices.clone());
        writeln!(head, r#""deviceProperties":{devices},"#)?;
        writeln!(head, r#""metadata":{},"#, json(metadata))?;
        writeln!(head, r#""baseTimeNanoseconds":{base_ns},"#)?;
        Ok(Self {
            events: Events {
                out,
                base_ns,
                is_empty: true,
                arrows: 0,
            },
            arrows: Arrows::default(),
            lists: 0,
        })
    }

    /// Adds a member that viewers pass over.
    pub(crate) fn list(&mut self, rows: Value) -> io::Result<()> {
        self.lists += 1;
        writeln!(
            self.events.out.room()?,
            r#""rows {}":{},"#,
            self.lists,
            json(rows)
        )
    }

    /// Only events may follow.
    pub(crate) fn with_events(mut self) -> Self {
        self.events.out.pending.extend(br#""traceEvents":["#);
        self
    }
}

impl Writer for Chrome<'_> {
    fn begin_rank(&mut self, _: &[RowGroup]) -> Result<()> {
        self.arrows = Arrows::default();
        Ok(())
    }

    fn process(&mut self, pid: i64, name: &str, label: &str, order: i64) -> io::Result<()> {
        let (events, track) = (&mut self.events, Track { pid, tid: 0 });
        events.metadata(track, "process_name", ("name", Arg::Text(name)))?;
        events.metadata(track, "process_labels", ("labels", Arg::Text(label)))?;
        let order = ("sort_index", Arg::Integer(order));
        events.metadata(track, "process_sort_index", order)
    }

    fn thread(&mut self, track: Track, name: &str, order: i64) -> io::Result<()> {
        let events = &mut self.events;
        events.metadata(track, "thread_name", ("name", Arg::Text(name)))?;
        let order = ("sort_index", Arg::Integer(order));
        events.metadata(track, "thread_sort_index", order)
    }

    fn slice(&mut self, track: Track, slice: &Slice<'_>, args: &ArgList<'_>) -> io::Result<()> {
        // Viewers show a beginning that has no end as a slice that did not end.
        let phase = if slice.end_ns.is_some() { 'X' } else { 'B' };
        let out = self.events.open(phase, track, slice.start_ns)?;
        if let Some(end_ns) = slice.end_ns {
            write!(out, r#""dur":{},"#, Micros(end_ns - slice.start_ns))?;
        }
        write!(out, r#""cat":"{}","#, slice.category)?;
        close(out, &slice.name, args.iter().copied())?;

        let end = End::new(track, slice);
        let draw = |call, work| self.events.arrow(call, work);
        match slice.link {
            Link::None => Ok(()),
            Link::Launches(call_id) => self.arrows.call(call_id, end, draw),
            Link::LaunchedBy(call_id) => self.arrows.work(call_id, end, draw),
        }
    }

    fn allocation(&mut self, track: Track, pid: i64, allocation: &Allocation) -> io::Result<()> {
        let out = self.events.open('i', track, allocation.time_ns)?;
        out.extend(br#""s":"t","cat":"cpu_instant_event","#);
        let args = [
            ("Total Reserved", allocation.reserved),
            ("Total Allocated", allocation.allocated),
            ("Bytes", Some(allocation.bytes)),
            ("Addr", allocation.address),
            ("Device Id", allocation.device.or(Some(-1))),
            // PyTorch numbers the CPU 0 and CUDA 1.
            ("Device Type", Some(allocation.device.is_some().into())),
        ];
        let known = |(key, value): (_, Option<i64>)| Some((key, Arg::Integer(value?)));
        close(out, "[memory]", args.into_iter().filter_map(known))?;

        if allocation.totals().next().is_none() {
            return Ok(());
        }
        let owner = Track { pid, tid: 0 };
        let out = self.events.open('C', owner, allocation.time_ns)?;
        let totals = allocation.totals();
        close(out, "memory", totals.map(|(key, n)| (key, Arg::Integer(n))))
    }

    fn counter(&mut self, pid: i64, reading: &Reading<'_>) -> io::Result<()> {
        let out = self
            .events
            .open('C', Track { pid, tid: 0 }, reading.time_ns)?;
        close(out, reading.name, [("value", Arg::Real(reading.value))])
    }

    fn finish(&mut self) -> io::Result<u64> {
        self.events.out.pending.extend(b"\n]}\n");
        self.events.out.flush()?;
        Ok(self.events.arrows)
    }

    fn bytes(&self) -> u64 {
        self.events.out.bytes()
    }
}

impl Events<'_> {
    fn arrow(&mut self, call: End, work: End) -> io::Result<()> {
        let Some(arrival_ns) = work.arrival_from(&call) else {
            return Ok(());
        };
        self.arrows += 1;
        let id = self.arrows;
        let out = self.open('s', call.track, call.start_ns)?;
        write!(out, r#""id":{id},"cat":"ac2g","name":"ac2g"}}"#)?;
        let out = self.open('f', work.track, arrival_ns)?;
        write!(out, r#""id":{id},"cat":"ac2g","name":"ac2g","bp":"e"}}"#)
    }

    fn metadata(&mut self, track: Track, name: &str, arg: (&str, Arg<'_>)) -> io::Result<()> {
        close(self.open('M', track, self.base_ns)?, name, [arg])
    }

    /// Starts an event with the members that all have.
    fn open(&mut self, phase: char, track: Track, time_ns: i64) -> io::Result<&mut Vec<u8>> {
        let separator = if self.is_empty { "\n" } else { ",\n" };
        self.is_empty = false;
        let (Track { pid, tid }, ts) = (track, Micros(time_ns - self.base_ns));
        let out = self.out.room()?;
        write!(
            out,
            r#"{separator}{{"ph":"{phase}","pid":{pid},"tid":{tid},"ts":{ts},"#
        )?;
        Ok(out)
    }
}

/// Ends an event with its name and arguments.
fn close<'a>(
    out: &mut Vec<u8>,
    name: &str,
    args: impl IntoIterator<Item = (&'a str, Arg<'a>)>,
) -> io::Result<()> {
    out.extend(br#""name":"#);
    string(out, name);
    out.extend(br#","args":{"#);
    for (key, arg) in args {
        write!(out, r#""{key}":"#)?;
        match arg {
            Arg::Integer(value) => write!(out, "{value}")?,
            Arg::Real(value) => write!(out, "{value:.3}")?,
            Arg::Triple([x, y, z]) => write!(out, "[{x},{y},{z}]")?,
            Arg::Json(text) if serde_json::from_str::<IgnoredAny>(text).is_ok() => {
                out.extend(text.as_bytes());
            }
            Arg::Text(text) | Arg::Json(text) => string(out, text),
        }
        out.push(b',');
    }
    out.pop_if(|last| *last == b',');
    out.write_all(b"}}")
}

fn string(out: &mut Vec<u8>, text: &str) {
    // With no early exit, the compiler checks many bytes at once.
    let is_special = |byte: u8| (byte < b' ') | (byte == b'"') | (byte == b'\\');
    if text.bytes().fold(false, |any, byte| any | is_special(byte)) {
        return out.extend(json(text).as_bytes());
    }
    out.push(b'"');
    out.extend(text.as_bytes());
    out.push(b'"');
}

/// Perfetto 52 rejects a whole file for one string that ends in `\\`, so that one is spelt out.
fn json(value: impl Into<Value>) -> String {
    // JSON holds no raw NUL, so one can stand for an escaped backslash meanwhile.
    let marked = value.into().to_string().replace(r"\\", "\0");
    marked.replace("\0\"", r#"\u005c""#).replace('\0', r"\\")
}

/// Nanoseconds, not negative, as exact decimal microseconds.
struct Micros(i64);

impl fmt::Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}
