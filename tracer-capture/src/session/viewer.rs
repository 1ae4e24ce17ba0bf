//! What a capture that writes nothing shows itself to.

use anyhow::Result;
use tracer_join::live::Glance;

pub struct Sight {
    pub pid: u32,
    pub command: String,
    pub now_ns: i64,
    /// `None` in the first seconds.
    pub glance: Option<Glance>,
    /// Of a step before the sources were switched on.
    pub untraced_step_ns: Option<i64>,
}

pub trait Viewer {
    /// Called once a second.
    fn show(&mut self, sight: Sight) -> Result<()>;

    /// Asked about every 10 ms.
    fn goes_on(&mut self) -> Result<bool> {
        Ok(true)
    }

    /// Whether warnings must wait until it has closed.
    fn covers_messages(&self) -> bool {
        false
    }

    fn close(&mut self) {}
}
