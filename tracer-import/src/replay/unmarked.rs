//! Gives a process's events to the search for steps, in a file that marks none.

use anyhow::Result;
use tracer_join::StepFinder;
use tracer_store::event::{ApiCall, NameId, Tid};
use tracer_store::names::Names;
use tracer_store::rows::Status;

use super::rank::Records;
use crate::parsed::{Activity, Clock, Slot, Task, Work};

/// Leaves `records` where they are.
pub fn feed(
    finder: &mut StepFinder,
    slot: Slot,
    records: &Records,
    clock: Clock,
    names: &Names,
) -> Result<()> {
    let (mut hosts, mut all_work) = (records.hosts.clone(), records.work.clone());
    while let Some(host) = hosts.next_if(|it| it.thread.slot == slot)? {
        let Some((start_ns, end_ns)) = clock.times(host.start_ns, host.end_ns) else {
            continue;
        };
        let (tid, name) = (Tid(host.thread.index), NameId(host.name));
        match host.activity() {
            Activity::Span(kind, Status::Ok) => {
                finder.span(tid, kind, name, start_ns..end_ns, names)
            }
            Activity::Call(class, _) if finder.wants_calls() => {
                finder.call(&ApiCall {
                    tid,
                    correlation_id: host.id as u32,
                    start_ns,
                    end_ns,
                    class,
                    is_driver: false,
                    name,
                });
                let is_due =
                    |it: &Work| it.placement.slot == slot && it.placement.correlation_id <= host.id;
                while let Some(work) = all_work.next_if(is_due)? {
                    if let Task::Kernel(name, _) = work.task() {
                        finder.kernel(work.placement.correlation_id as u32, name);
                    }
                }
            }
            _ => {}
        }
    }
    Ok(())
}
