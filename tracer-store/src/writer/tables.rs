//! The tables that grow.

use super::parts::{Growing, Parts};
use super::system::SampleRow;
use crate::event::Device;
use crate::losses::Loss;
use crate::rows::{
    CallRow, CollectiveRow, CopyRow, InflationRow, KernelRow, MemoryRow, OpRow, StepRow,
};
use crate::sites::{Site, SiteId};
use crate::system::{Counter, Stall, Stay, ThreadState};

macro_rules! tables {
    ($($name:ident: $row:ty,)*) => {
        #[derive(Default)]
        pub struct Tables {
            $(pub $name: Parts<$row>,)*
        }

        impl Tables {
            pub fn all(&self) -> impl Iterator<Item = &dyn Growing> {
                [$(&self.$name as &dyn Growing),*].into_iter()
            }

            pub fn all_mut(&mut self) -> impl Iterator<Item = &mut dyn Growing> {
                [$(&mut self.$name as &mut dyn Growing),*].into_iter()
            }

            /// As they will be after the next roll.
            pub fn successors(&self) -> Self {
                Self {
                    $($name: self.$name.successor(),)*
                }
            }
        }
    };
}

// A row goes before those that refer to it, for the sake of a reader that comes between.
tables! {
    losses: (Loss, u64),
    devices: Device,
    inflation: InflationRow,
    sites: (SiteId, Site),
    ops: OpRow,
    calls: CallRow,
    kernels: KernelRow,
    copies: CopyRow,
    memory: MemoryRow,
    collectives: CollectiveRow,
    states: ThreadState,
    stalls: Stall,
    stays: Stay,
    samples: SampleRow,
    counters: Counter,
    steps: StepRow,
}
