//! The importers, and which of them a file's content calls for.
//!
//! To add one, write a module that fills a [`Parsed`], and list it in `IMPORTERS`. `rocprof` is the
//! smallest example. A profiler that writes Chrome's trace events needs a file in `chrome` instead,
//! and a branch in its `span_at`. Name the format in `refusal`, and its file endings in `files`.

mod chrome;
mod naming;
mod nsys;
mod rocprof;

use std::path::Path;

use anyhow::{Result, bail};

use self::chrome::xplane;
use crate::parsed::Parsed;
use crate::refusal::NoTrace;
use crate::stream::Stream;

/// Looks at the first bytes.
type Recognise = fn(&Stream) -> bool;
/// Temporary data goes to the folder.
type Read = fn(Stream, &Path) -> Result<Parsed>;

/// The first that recognises a file reads it.
const IMPORTERS: &[(Recognise, Read)] = &[
    (nsys::is_report, nsys::read_report),
    (nsys::is_database, nsys::read),
    (xplane::is_xplane, xplane::read),
    (rocprof::is_rocprof, rocprof::read),
];

pub fn read(stream: Stream, folder: &Path) -> Result<Parsed> {
    if let Some(refusal) = NoTrace::recognise(stream.bytes()) {
        bail!(refusal);
    }
    match IMPORTERS.iter().find(|(recognises, _)| recognises(&stream)) {
        Some((_, read)) => read(stream, folder),
        // Trace events have no signature.
        None => chrome::read(stream, folder),
    }
}
