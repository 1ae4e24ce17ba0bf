//! How a traced process ended.

use crate::sites::SiteId;

/// The columns of `processes` for one that ended during the capture.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Exit {
    pub code: Option<i32>,
    pub signal: Option<i32>,
    pub out_of_memory: Option<Shortage>,
    /// The size of the allocation that failed, and where it was asked for.
    pub failed_bytes: Option<i64>,
    pub site: Option<SiteId>,
}

/// The `processes.out_of_memory` column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    Host,
    Device,
    /// Linux killed it.
    Killed,
}

impl Exit {
    pub fn is_death(&self) -> bool {
        self.signal.is_some() || self.code.is_some_and(|it| it != 0)
    }
}
