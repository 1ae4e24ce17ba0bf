//! The file's syntax: a JSON object whose last member lists the events, one a line.

use std::fmt;
use std::io::{self, Write};

use serde_json::Value;

use super::slices::Slice;
use super::tracks::Track;

const FLUSH_BYTES: usize = 64 << 10;

pub(super) struct Events<'a> {
    out: &'a mut dyn Write,
    pending: Vec<u8>,
    base_ns: i64,
    is_empty: bool,
}

impl<'a> Events<'a> {
    /// No event may start before `base_ns`.
    pub(super) fn begin(
        out: &'a mut dyn Write,
        base_ns: i64,
        header: Vec<(&str, Value)>,
    ) -> io::Result<Self> {
        let mut pending = b"{\n".to_vec();
        for (key, value) in header {
            writeln!(pending, r#""{key}":{},"#, json(value))?;
        }
        writeln!(pending, r#""baseTimeNanoseconds":{base_ns},"#)?;
        pending.extend(br#""traceEvents":["#);
        Ok(Self {
            out,
            pending,
            base_ns,
            is_empty: true,
        })
    }

    /// `write_args` writes the members of `args`, each followed by a comma.
    pub(super) fn slice(
        &mut self,
        track: Track,
        slice: &Slice<'_>,
        write_args: impl FnOnce(&mut Vec<u8>) -> io::Result<()>,
    ) -> io::Result<()> {
        // Viewers show a beginning that has no end as a slice that did not end.
        let phase = if slice.end_ns.is_some() { 'X' } else { 'B' };
        let out = self.open(phase, track, slice.start_ns)?;
        if let Some(end_ns) = slice.end_ns {
            write!(out, r#""dur":{},"#, Micros(end_ns - slice.start_ns))?;
        }
        let (category, name) = (slice.category, &slice.name);
        write!(out, r#""cat":"{category}","name":{name},"args":{{"#)?;
        write_args(out)?;
        out.pop_if(|last| *last == b',');
        out.write_all(b"}}")
    }

    /// Each end is a track, and a time within a slice on it.
    pub(super) fn arrow(
        &mut self,
        id: u64,
        from: (Track, i64),
        to: (Track, i64),
    ) -> io::Result<()> {
        let out = self.open('s', from.0, from.1)?;
        write!(out, r#""id":{id},"cat":"ac2g","name":"ac2g"}}"#)?;
        let out = self.open('f', to.0, to.1)?;
        write!(out, r#""id":{id},"cat":"ac2g","name":"ac2g","bp":"e"}}"#)
    }

    pub(super) fn metadata(
        &mut self,
        track: Track,
        name: &str,
        key: &str,
        value: Value,
    ) -> io::Result<()> {
        let out = self.open('M', track, self.base_ns)?;
        let value = json(value);
        write!(out, r#""name":"{name}","args":{{"{key}":{value}}}}}"#)
    }

    pub(super) fn finish(mut self) -> io::Result<()> {
        self.pending.extend(b"\n]}\n");
        self.out.write_all(&self.pending)?;
        self.out.flush()
    }

    /// Starts an event with the members that all have.
    fn open(&mut self, phase: char, track: Track, time_ns: i64) -> io::Result<&mut Vec<u8>> {
        if self.pending.len() >= FLUSH_BYTES {
            self.out.write_all(&self.pending)?;
            self.pending.clear();
        }
        let separator = if self.is_empty { "\n" } else { ",\n" };
        self.is_empty = false;
        let (Track { pid, tid }, ts) = (track, Micros(time_ns - self.base_ns));
        write!(
            self.pending,
            r#"{separator}{{"ph":"{phase}","pid":{pid},"tid":{tid},"ts":{ts},"#
        )?;
        Ok(&mut self.pending)
    }
}

/// Perfetto 52 rejects a whole file for one string that ends in `\\`, so that one is spelt out.
pub(super) fn json(value: impl Into<Value>) -> String {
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
