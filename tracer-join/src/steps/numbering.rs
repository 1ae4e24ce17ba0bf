//! Counts boundaries, and makes steps of them.

use tracer_store::rows::{StepRow, StepSource};

#[derive(Clone, Copy, Debug)]
pub struct Boundary {
    pub time_ns: i64,
    pub source: StepSource,
    /// How many backward passes began before it.
    pub passes: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Numbering {
    pub first_start_ns: Option<i64>,
    pub last: Option<Boundary>,
    /// The number of the step that the next boundary starts.
    pub next: u32,
}

impl Numbering {
    /// Uses up a number for a step that gets no row.
    pub fn skip(&mut self, start_ns: i64) {
        self.first_start_ns.get_or_insert(start_ns);
        self.next = self.next.wrapping_add(1);
    }

    /// Adds the step that `boundary` ends to `whole`, and returns the number of the one it starts.
    pub fn count(&mut self, boundary: Boundary, whole: &mut Vec<StepRow>) -> Option<u32> {
        let step = self.next;
        if let Some(last) = self.last {
            if boundary.time_ns <= last.time_ns {
                return None;
            }
            whole.push(StepRow {
                step: step.wrapping_sub(1),
                start_ns: last.time_ns,
                dur_ns: boundary.time_ns - last.time_ns,
                probed: true,
                source: boundary.source,
                microbatches: Some(boundary.passes - last.passes).filter(|&passes| passes > 0),
                tid: None,
                phase: None,
            });
        }
        self.last = Some(boundary);
        self.skip(boundary.time_ns);
        Some(step)
    }
}
