//! Makes one row of each collective, from the best that is known of it.
//!
//! One collective may show as a c10d operator, a back end's range, a probed call and a kernel.

use tracer_store::collectives::{Backend, Detail};
use tracer_store::event::Execution;
use tracer_store::rows::{Attribution, CollectiveRow, Status};

/// What a process has shown that says more than a span does.
#[derive(Clone, Default)]
pub struct Witnesses {
    pub device: bool,
    pub gloo_ranges: bool,
    pub gloo_probes: bool,
}

impl Witnesses {
    /// Whether a row that was made from a span would repeat another.
    pub fn supersede(&self, row: &CollectiveRow) -> bool {
        // gloo's sends and receives do not pass the probed functions.
        let is_probed = self.gloo_probes && !row.detail.operation.is_point_to_point();
        match row.backend {
            Backend::C10d => self.device || self.gloo_ranges || is_probed,
            Backend::Gloo => is_probed,
            Backend::Nccl | Backend::Hccl | Backend::Custom => true,
        }
    }
}

pub fn of_kernel(
    backend: Backend,
    detail: Detail,
    ran: &Execution,
    by: Attribution,
) -> CollectiveRow {
    CollectiveRow {
        detail,
        backend,
        status: Status::Ok,
        step: by.step,
        start_ns: ran.start_ns,
        dur_ns: Some(ran.end_ns - ran.start_ns),
        called: None,
        call: by.call,
        op: by.op,
        stream: Some(ran.stream),
    }
}
