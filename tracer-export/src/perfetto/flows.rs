//! Numbers the arrows from a call to its work.
//!
//! Slices that share a number are chained, so a graph launch needs one for each of its kernels,
//! and needs them before any is seen. They are counted ahead.

use std::ops::Range;

use anyhow::Result;
use rustc_hash::FxHashMap;
use tracer_query::parts::RowGroup;
use tracer_store::Table;

use crate::recent::Recent;
use crate::slices::Link;

#[derive(Default)]
pub(super) struct Flows {
    /// How much work a call has, for those with more than one piece.
    fan_out: FxHashMap<i64, u64>,
    launches: Recent<Launch>,
    last_id: u64,
    pub(super) arrows: u64,
}

struct Launch {
    ids: Range<u64>,
    works_seen: u64,
    call_seen: bool,
}

impl Flows {
    pub(super) fn begin_rank(&mut self, groups: &[RowGroup]) -> Result<()> {
        self.fan_out.clear();
        self.launches = Recent::default();
        let is_work = |group: &&RowGroup| matches!(group.table, Table::Kernels | Table::Copies);
        let mut groups: Vec<_> = groups.iter().filter(is_work).collect();
        groups.sort_by_key(|group| *group.keys.start());
        let mut seen = Recent::default();
        for group in groups {
            // A part may lack `call_id`, and a read needs some column.
            let call_ids = group.read(&["id", "call_id"])?.integers("call_id");
            for call_id in call_ids.iter().flatten() {
                match seen.get(call_id) {
                    Some(()) => *self.fan_out.entry(call_id).or_insert(1) += 1,
                    None => seen.insert(call_id, ()),
                }
            }
        }
        Ok(())
    }

    /// The numbers that a slice carries. Work may come before its call.
    pub(super) fn ids(&mut self, link: &Link) -> Vec<u64> {
        let (&Link::Launches(call_id) | &Link::LaunchedBy(call_id)) = link else {
            return Vec::new();
        };
        let mut launch = self.launches.remove(call_id).unwrap_or_else(|| {
            let first = self.last_id + 1;
            self.last_id += self.fan_out.remove(&call_id).unwrap_or(1);
            Launch {
                ids: first..self.last_id + 1,
                works_seen: 0,
                call_seen: false,
            }
        });
        let mut ids = launch.ids.clone();
        let ids = match link {
            Link::Launches(_) => {
                launch.call_seen = true;
                self.arrows += launch.works_seen;
                ids.collect()
            }
            _ => {
                let id = ids.nth(launch.works_seen as usize);
                launch.works_seen += 1;
                self.arrows += u64::from(launch.call_seen && id.is_some());
                id.into_iter().collect()
            }
        };
        self.launches.insert(call_id, launch);
        ids
    }
}
