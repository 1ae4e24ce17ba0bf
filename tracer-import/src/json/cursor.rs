//! Walks into a document of any shape, so that only its small values are ever held whole.

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;

use super::feed::Feed;
use super::scanner::{Scanned, Scanner, Stop};
use crate::stream::Stream;

/// What lies deeper than this in a value that is skipped must fit in memory.
const SKIPPED_DEPTH: u32 = 2;
const CUT_SHORT: &str = "it is cut short; copy it again, or let the profiler finish";

pub struct Cursor<'a, 'b>(Feed<'a, 'b>);

impl<'a, 'b> Cursor<'a, 'b> {
    pub fn new(stream: &'a mut Stream<'b>) -> Self {
        Self(Feed::new(stream, true))
    }

    /// `take` must consume the value of each member. Anything but an object has none.
    pub fn members(&mut self, mut take: impl FnMut(&mut Self, &[u8]) -> Result<()>) -> Result<()> {
        if self.enter(b'{')? {
            while let Some(key) = self.scan(|it| Ok(it.key()?.map(<[u8]>::to_vec)))? {
                take(self, &key)?;
            }
        }
        Ok(())
    }

    /// The same for the items of an array.
    pub fn items(&mut self, mut take: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        if self.enter(b'[')? {
            while self.scan(|it| it.peek_item())? != b']' {
                let before = self.0.stream.position();
                take(self)?;
                if self.0.stream.position() == before {
                    return Err(self.damaged());
                }
            }
            self.0.stream.consume(1);
        }
        Ok(())
    }

    pub fn value<T: DeserializeOwned>(&mut self) -> Result<T> {
        let at = self.0.stream.position();
        let value = self.scan(|it| Ok(serde_json::from_slice(it.value()?.0)))?;
        value.with_context(|| format!("the value at byte {at} is not what its format has there"))
    }

    pub fn skip(&mut self) -> Result<()> {
        self.skip_within(SKIPPED_DEPTH)
    }

    fn skip_within(&mut self, depth: u32) -> Result<()> {
        match self.scan(|it| it.peek())? {
            b'{' if depth > 0 => self.members(|it, _| it.skip_within(depth - 1)),
            b'[' if depth > 0 => self.items(|it| it.skip_within(depth - 1)),
            _ => self.scan(|it| it.value().map(drop)),
        }
    }

    fn enter(&mut self, bracket: u8) -> Result<bool> {
        let is_there = self.scan(|it| it.peek())? == bracket;
        match is_there {
            true => self.0.stream.consume(1),
            false => self.skip_within(0)?,
        }
        Ok(is_there)
    }

    fn scan<T>(&mut self, read: impl Fn(&mut Scanner) -> Scanned<T>) -> Result<T> {
        match self.0.scan(read)? {
            Ok(found) => Ok(found),
            Err(Stop::Incomplete) => bail!(CUT_SHORT),
            Err(_) => Err(self.damaged()),
        }
    }

    fn damaged(&self) -> anyhow::Error {
        let at = self.0.stream.position();
        anyhow::anyhow!("its JSON is damaged at byte {at}; copy it again")
    }
}
