//! The join, and a check of the rows that it makes of hostile events.

use tracer_join::Join;
use tracer_store::Source;
use tracer_store::names::Names;
use tracer_store::rows::{
    CallRow, CollectiveRow, CopyRow, KernelRow, MemoryRow, OpRow, Sink, StepRow, SystemRow,
};

pub struct Pipeline {
    pub join: Join,
    pub names: Names,
    pub now_ns: i64,
    rows: Rows,
}

impl Pipeline {
    pub const START_NS: i64 = 1_800_000_000_000_000_000;

    pub fn new() -> Self {
        let mut join = Join::default();
        join.coverage.begin(Self::START_NS);
        for source in Source::ALL {
            join.coverage.source_live(source, Self::START_NS);
        }
        Self {
            join,
            names: Names::default(),
            now_ns: Self::START_NS,
            rows: Rows(0),
        }
    }

    pub fn wait(&mut self, how_long: u8) {
        self.now_ns += 1 << (how_long % 36);
        self.join.advance(self.now_ns, &mut self.rows);
    }

    pub fn count_rows(mut self) -> usize {
        self.join.finish(&mut self.rows);
        self.rows.0
    }
}

struct Rows(usize);

impl Rows {
    fn check(&mut self, start_ns: i64, dur_ns: Option<i64>) {
        let dur_ns = dur_ns.unwrap_or(0);
        assert!(start_ns > 0 && dur_ns >= 0 && start_ns.checked_add(dur_ns).is_some());
        self.0 += 1;
    }
}

impl Sink for Rows {
    fn op(&mut self, row: OpRow) {
        assert!(row.parent < Some(row.serial));
        self.check(row.start_ns, row.dur_ns);
    }

    fn call(&mut self, row: CallRow) {
        self.check(row.start_ns, row.dur_ns);
    }

    fn kernel(&mut self, row: KernelRow) {
        let ran = row.kernel.execution;
        self.check(ran.start_ns, Some(ran.end_ns - ran.start_ns));
    }

    fn copy(&mut self, row: CopyRow) {
        let ran = row.transfer.execution;
        self.check(ran.start_ns, Some(ran.end_ns - ran.start_ns));
    }

    fn collective(&mut self, row: CollectiveRow) {
        self.check(row.start_ns, row.dur_ns);
    }

    fn step(&mut self, row: StepRow) {
        self.check(row.start_ns, Some(row.dur_ns));
    }

    fn memory(&mut self, _: MemoryRow) {
        self.0 += 1;
    }

    fn system(&mut self, _: SystemRow) {
        self.0 += 1;
    }
}
