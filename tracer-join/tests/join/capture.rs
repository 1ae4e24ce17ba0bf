//! Drives a join by hand and collects its rows, with no files.

use tracer_join::Join;
use tracer_store::Source;
use tracer_store::event::*;
use tracer_store::losses::Loss;
use tracer_store::names::Names;
use tracer_store::rows::*;

use crate::job::{Delivery, MS, START_NS};

pub const SECOND: i64 = 1000 * MS;

#[derive(Default)]
pub struct Rows {
    pub ops: Vec<OpRow>,
    pub calls: Vec<CallRow>,
    pub kernels: Vec<KernelRow>,
    pub copies: Vec<CopyRow>,
    pub steps: Vec<StepRow>,
    pub memory: Vec<MemoryRow>,
    /// Only a replay uses these.
    pub names: Names,
}

impl NamedSink for Rows {
    fn names(&mut self) -> &mut Names {
        &mut self.names
    }
}

impl Sink for Rows {
    fn op(&mut self, row: OpRow) {
        self.ops.push(row);
    }

    fn call(&mut self, row: CallRow) {
        self.calls.push(row);
    }

    fn kernel(&mut self, row: KernelRow) {
        self.kernels.push(row);
    }

    fn copy(&mut self, row: CopyRow) {
        self.copies.push(row);
    }

    fn memory(&mut self, row: MemoryRow) {
        self.memory.push(row);
    }

    fn step(&mut self, row: StepRow) {
        self.steps.push(row);
    }
}

/// Each event comes 50 µs after the one before it, on the thread `tid`.
pub struct Capture {
    pub join: Join,
    pub names: Names,
    pub rows: Rows,
    pub now_ns: i64,
    pub tid: Tid,
    next_id: u32,
}

impl Capture {
    /// A capture whose window is open and whose sources are all live.
    pub fn new() -> Self {
        let mut capture = Self::with(&Source::ALL);
        capture.join.coverage.begin(START_NS);
        capture
    }

    /// A capture whose window is not open yet.
    pub fn with(sources: &[Source]) -> Self {
        let mut join = Join::default();
        for &source in sources {
            join.coverage.source_live(source, START_NS);
        }
        Self {
            join,
            names: Names::default(),
            rows: Rows::default(),
            now_ns: START_NS,
            tid: Tid(1),
            next_id: 100,
        }
    }

    pub fn tick(&mut self) -> i64 {
        self.now_ns += 50_000;
        self.now_ns
    }

    pub fn open(&mut self, kind: SpanKind, name: &str) -> SpanToken {
        let (tid, time_ns, name) = (self.tid, self.tick(), self.names.intern(name));
        let token = SpanToken(time_ns as u64);
        self.join.host(
            HostEvent::Open {
                tid,
                time_ns,
                token,
                kind,
                name,
            },
            &self.names,
        );
        token
    }

    pub fn end(&mut self, token: SpanToken, ending: Ending) {
        let (tid, time_ns) = (self.tid, self.tick());
        self.join.host(
            HostEvent::Close {
                tid,
                time_ns,
                token,
                ending,
            },
            &self.names,
        );
    }

    pub fn span<T>(&mut self, kind: SpanKind, name: &str, body: impl FnOnce(&mut Self) -> T) -> T {
        let token = self.open(kind, name);
        let result = body(self);
        self.end(token, Ending::Returned);
        result
    }

    pub fn op<T>(&mut self, name: &str, body: impl FnOnce(&mut Self) -> T) -> T {
        self.span(SpanKind::Op, name, body)
    }

    /// Makes a call that the probe sees, and returns the record that CUPTI may deliver.
    pub fn call(&mut self, class: CallClass) -> ApiCall {
        let (tid, time_ns, name) = (self.tid, self.tick(), self.names.intern("probed"));
        self.join.host(
            HostEvent::Call {
                tid,
                time_ns,
                class,
                name,
            },
            &self.names,
        );
        self.unprobed_call(class)
    }

    pub fn unprobed_call(&mut self, class: CallClass) -> ApiCall {
        self.next_id += 3;
        ApiCall {
            tid: self.tid,
            correlation_id: self.next_id,
            start_ns: self.tick(),
            end_ns: self.tick(),
            class,
            is_driver: false,
            name: self.names.intern("recorded"),
        }
    }

    /// A launch that everything reports at once.
    pub fn launch(&mut self, kernel: &str) {
        let call = self.call(CallClass::Launch);
        self.join.api(call);
        self.kernel(kernel, execution(&call));
    }

    pub fn kernel(&mut self, name: &str, execution: Execution) {
        let kernel = kernel(self.names.intern(name), execution);
        self.join.kernel(kernel, &mut self.names);
    }

    /// Lets time pass, with the watermark.
    pub fn wait(&mut self, duration_ns: i64) {
        let until_ns = self.now_ns + duration_ns;
        while self.now_ns < until_ns {
            self.now_ns = until_ns.min(self.now_ns + 100 * MS);
            self.join.advance(self.now_ns, &mut self.rows);
        }
    }

    pub fn feed(&mut self, delivery: &Delivery) {
        for &event in &delivery.host {
            self.join.host(event, &self.names);
        }
        for event in &delivery.device {
            match *event {
                DeviceEvent::Api(call) => self.join.api(call),
                DeviceEvent::Kernel(kernel) => self.join.kernel(kernel, &mut self.names),
                _ => unreachable!("the job only launches"),
            }
        }
        self.now_ns = delivery.watermark_ns;
        self.join.advance(self.now_ns, &mut self.rows);
    }

    /// Ends the capture and returns its losses.
    pub fn finish(&mut self) -> Vec<(Loss, u64)> {
        let end_ns = self.tick();
        self.join.coverage.end(end_ns);
        self.join.finish(&mut self.rows);
        self.rows.ops.sort_by_key(|op| op.serial);
        self.join.take_losses().iter().collect()
    }

    /// The name of a finished capture's op, or `-`.
    pub fn op_name(&self, serial: Option<Serial>) -> &str {
        serial.map_or("-", |serial| self.names.get(self.op_row(serial).name))
    }

    pub fn op_row(&self, serial: Serial) -> &OpRow {
        let index = self.rows.ops.binary_search_by_key(&serial, |op| op.serial);
        &self.rows.ops[index.expect("a link to an op that is not stored")]
    }

    /// The op of each kernel.
    pub fn kernel_ops(&self) -> Vec<&str> {
        let kernels = self.rows.kernels.iter();
        kernels
            .map(|row| self.op_name(row.attribution.op))
            .collect()
    }
}

/// Work that `call` launched.
pub fn execution(call: &ApiCall) -> Execution {
    Execution {
        correlation_id: call.correlation_id,
        device: 0,
        stream: 7,
        graph_id: 0,
        node: Default::default(),
        start_ns: call.end_ns,
        end_ns: call.end_ns + 900,
    }
}

pub fn kernel(name: NameId, execution: Execution) -> Kernel {
    Kernel {
        execution,
        name,
        grid: [1, 2, 3],
        block: [4, 5, 6],
        registers: 32,
        shared_memory: 1024,
    }
}
