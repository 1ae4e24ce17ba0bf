//! Holds allocations until their step is known.

use tracer_store::event::Allocation;
use tracer_store::rows::{MemoryRow, Sink};

use super::Output;
use super::ops::Ops;
use super::queue::Queue;
use super::spans::Context;
use crate::steps::Steps;

const MAX_WAITING: usize = 200_000;

#[derive(Clone, Default)]
pub struct Allocations(Queue<(Allocation, Context)>);

impl Allocations {
    pub fn add(&mut self, allocation: Allocation, context: Context) {
        self.0.push((allocation, context));
    }

    /// Writes those that are ready, and those that there is no room to hold.
    pub fn release(&mut self, ops: &Ops, steps: &mut Steps, out: &mut Output<impl Sink>) {
        while let Some(&(allocation, context)) = self.0.front() {
            let time_ns = allocation.time_ns;
            let is_inside = out.coverage.window.contains(&time_ns);
            if is_inside && time_ns >= steps.horizon() {
                if self.0.len() <= MAX_WAITING {
                    break;
                }
                steps.force(time_ns + 1);
                out.follow(steps);
            }
            self.0.pop_front();
            if is_inside && out.selector.keeps_op(time_ns) {
                out.sink.memory(MemoryRow {
                    op: ops.stored(context, out.selector).innermost(),
                    step: steps.index.at(Some(allocation.tid), time_ns),
                    allocation,
                });
            }
        }
    }
}
