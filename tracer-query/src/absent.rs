//! The ranks that a job has, and its trace lacks.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};

use serde::{Deserialize, Serialize};
use tracer_store::Table;

use crate::parts::{self, Snapshot};
use crate::text::rank_list;

/// All of a job's ranks know its size, so a query on one of a thousand need not open the rest.
const ASKED: usize = 4;
/// A trace can hold no more.
const MAX_SIZE: i64 = 1 << 17;

/// Its `Display` completes "this trace".
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AbsentRanks {
    pub world_size: i32,
    pub ranks: Vec<i32>,
}

impl AbsentRanks {
    /// Files that cannot be read are left for the query that needs them to report.
    pub fn of(trace: &Snapshot) -> Option<Self> {
        let parts = trace.parts(Table::Processes).ok()?;
        let present: BTreeSet<_> = parts.iter().map(|it| it.rank).collect();
        let size_of = |&rank: &i32| {
            let groups = parts::row_groups_of(trace, &[Table::Processes], "pid", |it| it == rank);
            let columns = groups.ok()?.last()?.read(&["world_size"]).ok()?;
            columns.integers("world_size").iter().flatten().max()
        };
        let world_size = present.iter().take(ASKED).find_map(size_of)?.min(MAX_SIZE) as i32;
        let ranks: Vec<_> = (0..world_size).filter(|it| !present.contains(it)).collect();
        (!ranks.is_empty()).then_some(Self { world_size, ranks })
    }
}

impl Display for AbsentRanks {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (ranks, all) = (rank_list(&self.ranks), self.world_size);
        write!(f, "lacks {ranks} of the job's {all}")
    }
}
