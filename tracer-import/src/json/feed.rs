//! Gives a scanner as many bytes of a stream as it needs, up to the limits for one value.

use anyhow::{Error, Result, anyhow};

use super::scanner::{MAX_DEPTH, Scanned, Scanner, Stop};
use crate::refusal::NoTrace;
use crate::stream::Stream;

const MAX_VALUE_BYTES: usize = 16 << 20;

pub struct Feed<'a, 'b> {
    pub stream: &'a mut Stream<'b>,
    /// Until this is known, a value beyond the limits only shows that the file is no trace.
    pub is_trace: bool,
}

impl<'a, 'b> Feed<'a, 'b> {
    pub fn new(stream: &'a mut Stream<'b>, is_trace: bool) -> Self {
        if stream.bytes().starts_with("\u{feff}".as_bytes()) {
            stream.consume(3);
        }
        Self { stream, is_trace }
    }

    /// Consumes what `read` has scanned, if it succeeds. `Incomplete` means that the file has ended.
    pub fn scan<T>(&mut self, read: impl Fn(&mut Scanner) -> Scanned<T>) -> Result<Scanned<T>> {
        loop {
            let mut scanner = Scanner::new(self.stream.bytes());
            let (outcome, used) = (read(&mut scanner), scanner.at);
            match outcome {
                Ok(_) => self.stream.consume(used),
                Err(Stop::TooDeep) => return Err(self.too_deep()),
                Err(Stop::Incomplete) if self.read_more()? => continue,
                Err(_) => {}
            }
            return Ok(outcome);
        }
    }

    pub fn read_more(&mut self) -> Result<bool> {
        if self.stream.bytes().len() > MAX_VALUE_BYTES {
            let mib = MAX_VALUE_BYTES >> 20;
            return Err(self.refuse(format!("is larger than {mib} MiB, the limit for one event")));
        }
        self.stream.read_more(MAX_VALUE_BYTES + 1)
    }

    pub fn too_deep(&self) -> Error {
        let fault = format!("nests deeper than {MAX_DEPTH} levels, the limit for nesting");
        self.refuse(fault)
    }

    fn refuse(&self, fault: String) -> Error {
        let cause = format!("the value at byte {} {fault}", self.stream.position());
        match self.is_trace {
            true => anyhow!("{cause}; remove that event, or record the trace again"),
            false => NoTrace::new(cause).into(),
        }
    }
}
