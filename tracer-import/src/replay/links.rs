//! Finds the call of each piece of device work, by walking both in order of correlation id.

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use tracer_join::Launch;
use tracer_store::event::NameId;
use tracer_store::rows::{Attribution, Label, Serial};

use crate::parsed::{Merge, Record, label};

/// A [`Launch`] on disk.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Link {
    correlation_id: i64,
    start_ns: i64,
    returned_ns: i64,
    call: u64,
    op: u64,
    op_name: u32,
    step: u32,
    has_step: u32,
    origin: u32,
}

impl Link {
    pub fn new(correlation_id: i64, start_ns: i64, launch: Launch) -> Self {
        let by = launch.attribution;
        Self {
            correlation_id,
            start_ns,
            returned_ns: launch.returned_ns.unwrap_or(0),
            call: by.call.map_or(0, Serial::get),
            op: by.op.map_or(0, Serial::get),
            op_name: launch.op_name.map_or(0, |it| it.0),
            step: by.step.unwrap_or(0),
            has_step: by.step.is_some().into(),
            origin: by.origin.index() as u32,
        }
    }

    fn launch(self) -> Launch {
        let attribution = Attribution {
            call: Serial::new(self.call),
            op: Serial::new(self.op),
            graph_op: None,
            step: (self.has_step != 0).then_some(self.step),
            origin: label(self.origin as u8),
        };
        Launch {
            attribution,
            op_name: attribution.op.map(|_| NameId(self.op_name)),
            op_inferred: false,
            returned_ns: Some(self.returned_ns),
        }
    }
}

impl Record for Link {
    type Key = (i64, i64);

    fn key(&self) -> Self::Key {
        (self.correlation_id, self.start_ns)
    }
}

pub struct Links<'a> {
    rest: Merge<'a, Link>,
    current: Option<Link>,
    /// Whether 0 stands for "none", as it does if several calls have it.
    is_zero_shared: bool,
}

impl<'a> Links<'a> {
    pub fn new(rest: Merge<'a, Link>, calls_with_zero: u64) -> Self {
        Self {
            rest,
            current: None,
            is_zero_shared: calls_with_zero > 1,
        }
    }

    /// Must be asked in order of id and start. Of calls that share an id, the work belongs to the
    /// last that started before it, or else to the first.
    pub fn launch(&mut self, id: i64, start_ns: i64) -> Result<Option<Launch>> {
        loop {
            let has_one = self.current.is_some_and(|link| link.correlation_id == id);
            let is_due = |link: &Link| {
                link.key() <= (id, start_ns) || (link.correlation_id == id && !has_one)
            };
            match self.rest.next_if(is_due)? {
                Some(link) => self.current = Some(link),
                None => {
                    let is_linked = has_one && !(id == 0 && self.is_zero_shared);
                    return Ok(self.current.filter(|_| is_linked).map(Link::launch));
                }
            }
        }
    }
}
