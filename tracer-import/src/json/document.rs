//! Walks a file in the trace event format: an array of events, or an object that holds one.

use anyhow::{Result, bail};

use tracer_store::losses::Loss;

use super::event::Event;
use super::feed::Feed;
use super::scanner::{Scanned, Scanner, Stop};
use super::value::Value;
use crate::flaws::Flaws;
use crate::refusal::NoTrace;
use crate::stream::Stream;

/// An array that begins with this many items that are no events is not a trace.
const MAX_STRANGERS: u64 = 100;

pub trait Visitor {
    fn event(&mut self, event: &Event<'_>) -> Result<()>;
    /// A member of the top level, other than the events.
    fn member(&mut self, key: &[u8], value: Value<'_>) -> Result<()>;
    fn flaws(&mut self) -> &mut Flaws;
}

pub fn read(stream: &mut Stream<'_>, visitor: &mut impl Visitor) -> Result<()> {
    let mut document = Document {
        feed: Feed::new(stream, false),
        visitor,
        events: 0,
        strangers: 0,
    };
    let is_whole = document.top_level()?;
    if !document.feed.is_trace {
        bail!(NoTrace::new(match is_whole {
            true => "it is JSON, but has no \"traceEvents\"",
            false => "it is not valid JSON, or ends before its \"traceEvents\"",
        }));
    }
    if is_whole && document.feed.scan(|scanner| scanner.peek())?.is_ok() {
        let at = document.feed.stream.position();
        let detail = || format!("it starts at byte {at}");
        document.visitor.flaws().note(Loss::Trailing, detail);
    }
    // A compressed file's checksum comes last.
    stream.skip_to_end()?;
    if !is_whole || stream.is_cut_short() {
        let detail = || format!("it ends at byte {}", stream.position());
        visitor.flaws().note(Loss::Truncated, detail);
    }
    Ok(())
}

struct Document<'a, 'b, V> {
    feed: Feed<'a, 'b>,
    visitor: &'a mut V,
    events: u64,
    strangers: u64,
}

/// How the array of events ended.
#[derive(PartialEq, Eq)]
enum End {
    Closed,
    AfterEvent,
    InsideEvent,
}

impl<V: Visitor> Document<'_, '_, V> {
    /// Returns whether the document is whole.
    fn top_level(&mut self) -> Result<bool> {
        let first = self.feed.scan(|scanner| scanner.peek())?;
        self.feed.stream.consume(first.is_ok().into());
        match first {
            // The format allows a bare array to stay open.
            Ok(b'[') => Ok(self.events()? != End::InsideEvent),
            Ok(b'{') => self.members(),
            Ok(_) => bail!(NoTrace::new("it is neither JSON nor SQLite")),
            Err(_) => bail!(NoTrace::new("it is empty")),
        }
    }

    fn members(&mut self) -> Result<bool> {
        loop {
            let key = self.feed.scan(|scanner| {
                let key = scanner.key()?.map(<[u8]>::to_vec);
                key.map(|key| Ok((key, scanner.peek()?))).transpose()
            })?;
            let stop = match key {
                Ok(None) => return Ok(true),
                Ok(Some((key, b'['))) if key == b"traceEvents" => {
                    self.feed.stream.consume(1);
                    match self.events()? {
                        End::Closed => continue,
                        _ => return Ok(false),
                    }
                }
                Ok(Some((key, _))) => match self.feed.scan(|it| Ok(it.value()?.0.to_vec()))? {
                    Ok(value) => {
                        self.visitor.member(&key, Value(&value))?;
                        continue;
                    }
                    Err(stop) => stop,
                },
                Err(stop) => stop,
            };
            if stop == Stop::Incomplete || !self.skip_damaged_member()? {
                return Ok(false);
            }
        }
    }

    /// Kineto writes users' metadata as it is given. Moves to the next line that starts a member.
    fn skip_damaged_member(&mut self) -> Result<bool> {
        self.note_damage();
        self.skip_until(|scanner, first| {
            Ok(first == b'\n' && matches!(scanner.peek()?, b'"' | b'}'))
        })
    }

    fn events(&mut self) -> Result<End> {
        self.feed.is_trace = true;
        loop {
            match self.events_at_hand()? {
                Ok(()) => return Ok(End::Closed),
                Err(Stop::Incomplete) => {
                    if !self.feed.read_more()? {
                        return Ok(match self.feed.stream.bytes() {
                            [] => End::AfterEvent,
                            _ => End::InsideEvent,
                        });
                    }
                }
                Err(Stop::TooDeep) => return Err(self.feed.too_deep()),
                Err(Stop::Damaged) => {
                    if !self.skip_damaged_event()? {
                        return Ok(End::InsideEvent);
                    }
                }
            }
        }
    }

    /// Visits events up to the end of the array, or up to one that cannot be read.
    fn events_at_hand(&mut self) -> Result<Scanned<()>> {
        let mut scanner = Scanner::new(self.feed.stream.bytes());
        let (used, outcome) = loop {
            let first = scanner.peek_item();
            let start = scanner.at;
            let mut event = Event::default();
            let scanned = match first {
                Ok(b'{') => event.scan(&mut scanner),
                Ok(b']') => break (start + 1, Ok(())),
                Ok(b'[') => scanner.value().and(Err(Stop::Damaged)),
                other => other.and(Err(Stop::Damaged)),
            };
            if let Err(stop) = scanned {
                break (start, Err(stop));
            }
            if std::mem::take(&mut scanner.met_raw_quote) {
                self.visitor.flaws().add(Loss::RawQuote, 1);
            }
            if event.ph.is_present() {
                self.events += 1;
                self.visitor.event(&event)?;
            } else if self.events == 0 {
                meet_stranger(&mut self.strangers)?;
            }
        };
        self.feed.stream.consume(used);
        Ok(outcome)
    }

    /// Moves past the next `}` that is followed by another event, or by the end of the array.
    fn skip_damaged_event(&mut self) -> Result<bool> {
        if self.events == 0 {
            if self.feed.stream.bytes().first() != Some(&b'{') {
                bail!(NoTrace::new(NO_EVENTS));
            }
            meet_stranger(&mut self.strangers)?;
        }
        self.note_damage();
        self.skip_until(|scanner, first| {
            if first != b'}' {
                return Ok(false);
            }
            let next = scanner.peek_item()?;
            scanner.at += 1;
            Ok(match next {
                b'{' => scanner.peek()? == b'"',
                b']' => scanner.peek().is_err() || matches!(scanner.peek()?, b',' | b'}'),
                _ => false,
            })
        })
    }

    fn note_damage(&mut self) {
        let at = self.feed.stream.position();
        let detail = || format!("the first is at byte {at}");
        self.visitor.flaws().note(Loss::Damaged, detail);
    }

    /// Moves past the first byte that `is_last` accepts, which may look at what follows it.
    /// Returns whether there is one.
    fn skip_until(&mut self, is_last: impl Fn(&mut Scanner, u8) -> Scanned<bool>) -> Result<bool> {
        loop {
            let found = match self.feed.stream.bytes() {
                [first, rest @ ..] => is_last(&mut Scanner::new(rest), *first),
                [] => Err(Stop::Incomplete),
            };
            match found {
                Ok(is_found) => {
                    self.feed.stream.consume(1);
                    if is_found {
                        return Ok(true);
                    }
                }
                Err(_) if self.feed.read_more()? => {}
                Err(_) => return Ok(false),
            }
        }
    }
}

const NO_EVENTS: &str = "its array does not hold trace events";

fn meet_stranger(strangers: &mut u64) -> Result<()> {
    *strangers += 1;
    if *strangers == MAX_STRANGERS {
        bail!(NoTrace::new(NO_EVENTS));
    }
    Ok(())
}
