//! Perfetto's protobuf: one sequence of track events, with interned strings.
//!
//! The reader sorts packets by time and keeps the order of those that tie. So the end of a slice is
//! written only when the next slice on its track begins.

mod flows;
mod protos;
mod strings;

use std::io::{self, Write};

use anyhow::Result;
use prost::Message;
use rustc_hash::FxHashMap;
use serde_json::Value;
use tracer_query::parts::RowGroup;

use self::flows::Flows;
use self::protos::{
    ChromeEventBundle, ChromeMetadata, CounterDescriptor, DebugAnnotation, ProcessDescriptor,
    ThreadDescriptor, Trace, TracePacket, TrackDescriptor, TrackEvent,
};
use self::strings::Strings;
use crate::args::{Arg, ArgList};
use crate::counters::Reading;
use crate::memory::Allocation;
use crate::slices::{Place, Slice};
use crate::timeline::Header;
use crate::writer::{Output, Track, Writer};

pub(crate) struct Perfetto<'a> {
    out: Output<'a>,
    /// The packets of device work that starts at `tied_ns`. They wait for any call of the same
    /// time, since an arrow leaves whichever slice is read first.
    tied: Vec<u8>,
    tied_ns: i64,
    strings: Strings,
    flows: Flows,
    last_uuid: u64,
    processes: FxHashMap<i64, u64>,
    threads: FxHashMap<Track, Thread>,
    counters: FxHashMap<(i64, String), u64>,
}

#[derive(Default)]
struct Thread {
    uuid: u64,
    /// The ends that are not yet written, innermost last.
    ends: Vec<i64>,
}

impl<'a> Perfetto<'a> {
    pub(crate) fn begin(out: &'a mut dyn Write, header: &Header, metadata: &Value) -> Self {
        let members = metadata.as_object().into_iter().flatten();
        let members = members.map(|(name, value)| (name.as_str(), value));
        let members = members.chain([("devices", &header.devices)]);
        let metadata = members.map(|(name, value)| ChromeMetadata {
            name: format!("systrace-{name}"),
            string_value: value.as_str().map_or(value.to_string(), str::to_owned),
        });
        let metadata = metadata.collect();
        let mut out = Output::new(out);
        let first = TracePacket {
            sequence_flags: protos::SEQ_INCREMENTAL_STATE_CLEARED,
            chrome_events: Some(ChromeEventBundle { metadata }),
            ..TracePacket::default()
        };
        put(&mut out.pending, first);
        Self {
            out,
            tied: Vec::new(),
            tied_ns: 0,
            strings: Strings::default(),
            flows: Flows::default(),
            last_uuid: 0,
            processes: FxHashMap::default(),
            threads: FxHashMap::default(),
            counters: FxHashMap::default(),
        }
    }

    /// Announces a track, and returns the id that it is given.
    fn describe(&mut self, track: TrackDescriptor) -> io::Result<u64> {
        self.last_uuid += 1;
        let uuid = self.last_uuid;
        let packet = TracePacket {
            track_descriptor: Some(TrackDescriptor { uuid, ..track }),
            ..TracePacket::default()
        };
        put(self.out.room()?, packet);
        Ok(uuid)
    }

    fn counter_track(&mut self, pid: i64, name: String, unit: i32) -> io::Result<u64> {
        let key = (pid, name);
        if let Some(&uuid) = self.counters.get(&key) {
            return Ok(uuid);
        }
        let uuid = self.describe(TrackDescriptor {
            name: Some(key.1.clone()),
            parent_uuid: self.processes.get(&pid).copied(),
            counter: Some(CounterDescriptor { unit }),
            ..TrackDescriptor::default()
        })?;
        self.counters.insert(key, uuid);
        Ok(uuid)
    }

    fn annotation(&mut self, key: &str, arg: Arg<'_>) -> DebugAnnotation {
        let mut annotation = DebugAnnotation {
            name_iid: self.strings.keys.number(key),
            ..DebugAnnotation::default()
        };
        let mut intern = |text: &str| Some(self.strings.values.number(text));
        match arg {
            Arg::Integer(value) => annotation.int_value = Some(value),
            Arg::Real(value) => annotation.double_value = Some(value),
            Arg::Triple(axes) => annotation.string_value_iid = intern(&format!("{axes:?}")),
            Arg::Text(text) | Arg::Json(text) => annotation.string_value_iid = intern(text),
        }
        annotation
    }
}

impl Writer for Perfetto<'_> {
    fn begin_rank(&mut self, groups: &[RowGroup]) -> Result<()> {
        self.flows.begin_rank(groups)
    }

    fn process(&mut self, pid: i64, name: &str, _: &str, _: i64) -> io::Result<()> {
        let process_name = name.to_owned();
        let uuid = self.describe(TrackDescriptor {
            process: Some(ProcessDescriptor { pid, process_name }),
            ..TrackDescriptor::default()
        })?;
        self.processes.insert(pid, uuid);
        Ok(())
    }

    fn thread(&mut self, track: Track, name: &str, _: i64) -> io::Result<()> {
        let uuid = self.describe(TrackDescriptor {
            thread: Some(ThreadDescriptor {
                pid: track.pid,
                tid: track.tid,
                thread_name: name.to_owned(),
            }),
            ..TrackDescriptor::default()
        })?;
        self.threads.entry(track).or_default().uuid = uuid;
        Ok(())
    }

    fn slice(&mut self, track: Track, slice: &Slice<'_>, args: &ArgList<'_>) -> io::Result<()> {
        let mut begin = TrackEvent {
            r#type: protos::TYPE_SLICE_BEGIN,
            category_iids: Some(self.strings.categories.number(slice.category)),
            name_iid: Some(self.strings.names.number(&slice.name)),
            debug_annotations: (args.iter())
                .map(|&(key, arg)| self.annotation(key, arg))
                .collect(),
            flow_ids: self.flows.ids(&slice.link),
            ..TrackEvent::default()
        };
        let out = self.out.room()?;
        if let Some(new) = self.strings.take_new() {
            let packet = TracePacket {
                interned_data: Some(new),
                ..TracePacket::default()
            };
            put(out, packet);
        }
        if slice.start_ns != self.tied_ns {
            out.append(&mut self.tied);
            self.tied_ns = slice.start_ns;
        }
        let out = match slice.place {
            Place::Stream { .. } => &mut self.tied,
            _ => out,
        };
        let thread = self.threads.entry(track).or_default();
        thread.end_until(slice.start_ns, out);
        thread.ends.extend(slice.end_ns);
        begin.track_uuid = thread.uuid;
        put_event(out, slice.start_ns, begin);
        Ok(())
    }

    fn allocation(&mut self, _: Track, pid: i64, allocation: &Allocation) -> io::Result<()> {
        for (name, bytes) in allocation.totals() {
            let event = TrackEvent {
                r#type: protos::TYPE_COUNTER,
                track_uuid: self.counter_track(
                    pid,
                    format!("memory {name}"),
                    protos::UNIT_SIZE_BYTES,
                )?,
                counter_value: Some(bytes),
                ..TrackEvent::default()
            };
            put_event(self.out.room()?, allocation.time_ns, event);
        }
        Ok(())
    }

    fn counter(&mut self, pid: i64, reading: &Reading<'_>) -> io::Result<()> {
        let unit = match reading.name.ends_with("_bytes") {
            true => protos::UNIT_SIZE_BYTES,
            false => protos::UNIT_UNSPECIFIED,
        };
        let event = TrackEvent {
            r#type: protos::TYPE_COUNTER,
            track_uuid: self.counter_track(pid, reading.name.to_owned(), unit)?,
            double_counter_value: Some(reading.value),
            ..TrackEvent::default()
        };
        put_event(self.out.room()?, reading.time_ns, event);
        Ok(())
    }

    fn finish(&mut self) -> io::Result<u64> {
        self.out.pending.append(&mut self.tied);
        for thread in self.threads.values_mut() {
            thread.end_until(i64::MAX, self.out.room()?);
        }
        self.out.flush()?;
        Ok(self.flows.arrows)
    }

    fn bytes(&self) -> u64 {
        self.out.bytes()
    }
}

impl Thread {
    fn end_until(&mut self, now_ns: i64, out: &mut Vec<u8>) {
        while let Some(end_ns) = self.ends.pop_if(|end_ns| *end_ns <= now_ns) {
            let end = TrackEvent {
                r#type: protos::TYPE_SLICE_END,
                track_uuid: self.uuid,
                ..TrackEvent::default()
            };
            put_event(out, end_ns, end);
        }
    }
}

fn put_event(out: &mut Vec<u8>, time_ns: i64, event: TrackEvent) {
    let packet = TracePacket {
        timestamp: Some(time_ns.unsigned_abs()),
        sequence_flags: match event.name_iid {
            Some(_) => protos::SEQ_NEEDS_INCREMENTAL_STATE,
            None => 0,
        },
        track_event: Some(event),
        ..TracePacket::default()
    };
    put(out, packet);
}

fn put(out: &mut Vec<u8>, mut packet: TracePacket) {
    packet.trusted_packet_sequence_id = 1;
    (Trace { packet }.encode(out)).expect("a vector has room for anything");
}
