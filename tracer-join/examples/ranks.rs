//! Writes a made-up data-parallel job of about 100,000 events a rank: `ranks TRACE RANKS LATE_RANK`.
//!
//! Each host has eight ranks and a clock that is off by up to 3 ms. One rank spends 20 ms of each
//! step in Python, for which the others wait in their first all-reduce.

use std::error::Error;
use std::path::Path;

use fastrand::Rng;
use tracer_store::collectives::{Backend, Detail, Operation};
use tracer_store::coverage::Coverage;
use tracer_store::event::{CallClass, Execution, Kernel, SpanKind, Tid};
use tracer_store::rows::{
    Attribution, CallRow, CollectiveRow, KernelRow, NamedSink, OpRow, Origin, Serial, Sink, Status,
    StepSource,
};
use tracer_store::writer::Writer;
use tracer_store::{Manifest, Process, Source, StepRow};

const START_NS: i64 = 1_800_000_000_000_000_000;
const STEPS: u32 = 100;
/// A capture makes a part of every two seconds.
const STEPS_A_PART: u32 = 20;
/// Each is an op, a call and a kernel.
const LAUNCHES: i64 = 326;
const BUCKETS: i64 = 8;
const LAUNCH_NS: i64 = 200_000;
const DELAY_NS: i64 = 20_000_000;

fn main() -> Result<(), Box<dyn Error>> {
    let [_, trace, ranks, late] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: ranks TRACE RANKS LATE_RANK".into());
    };
    let (trace, ranks, late) = (Path::new(trace), ranks.parse()?, late.parse::<i32>()?);
    Writer::create_folder(trace)?;
    for rank in 0..ranks {
        write_rank(trace, rank, ranks, rank == late)?;
    }
    Ok(Manifest::new(true).write(trace)?)
}

fn write_rank(trace: &Path, rank: i32, ranks: i32, is_late: bool) -> Result<(), Box<dyn Error>> {
    let host = rank / 8;
    let process = Process {
        rank,
        pid: 1000 + rank as u32,
        host: format!("node{host}"),
        command: "python train.py".into(),
        tool: "systrace",
        level: "standard",
    };
    let mut job = Job {
        writer: Writer::for_rank(trace, process)?,
        own: Rng::with_seed(rank as u64),
        serial: Serial::MIN,
        step: 0,
    };
    // Every rank draws the same times from this.
    let mut common = Rng::with_seed(u64::MAX);
    let mut now_ns = START_NS + Rng::with_seed(host as u64).i64(-3_000_000..3_000_000);
    let mut coverage = Coverage::default();
    coverage.begin(now_ns);
    Source::ALL
        .into_iter()
        .for_each(|it| coverage.source_live(it, now_ns));
    let detail = Detail {
        bytes: Some(25 << 20),
        group_size: Some(ranks as u32),
        group_rank: Some(rank as u32),
        ..Operation::AllReduce.into()
    };
    for step in 0..STEPS {
        let (start_ns, lag_ns) = (now_ns, if is_late { DELAY_NS } else { 0 });
        job.step = step;
        for place in 0..LAUNCHES - BUCKETS {
            let (op, kernel) = (
                format!("aten::op{}", place % 40),
                format!("kernel{}", place % 60),
            );
            let launch_ns = start_ns + lag_ns + place * LAUNCH_NS;
            job.launch(&op, &kernel, launch_ns, launch_ns + LAUNCH_NS - 10_000);
        }
        let mut launch_ns = start_ns + lag_ns + (LAUNCHES - BUCKETS) * LAUNCH_NS;
        now_ns = launch_ns - lag_ns + DELAY_NS;
        for _ in 0..BUCKETS {
            now_ns += common.i64(1_000_000..2_000_000);
            let (by, ran) = job.launch(
                "c10d::allreduce_",
                "ncclDevKernel_AllReduce",
                launch_ns,
                now_ns,
            );
            job.writer.collective(CollectiveRow {
                step: by.step,
                call: by.call,
                ..CollectiveRow::on_host(Backend::Nccl, detail, Tid(1), ran.start_ns)
                    .ended(ran.end_ns, Status::Ok)
            });
            launch_ns = now_ns;
        }
        job.writer.step(StepRow {
            step,
            start_ns,
            dur_ns: now_ns - start_ns,
            probed: true,
            source: StepSource::Optimizer,
            microbatches: Some(1),
            tid: None,
            phase: None,
        });
        if (step + 1) % STEPS_A_PART == 0 {
            job.writer.roll(&coverage)?;
        }
    }
    coverage.end(now_ns);
    Ok(job.writer.finish_rank(&coverage).map(drop)?)
}

struct Job {
    writer: Writer,
    own: Rng,
    serial: Serial,
    step: u32,
}

impl Job {
    fn launch(
        &mut self,
        op: &str,
        kernel: &str,
        start_ns: i64,
        end_ns: i64,
    ) -> (Attribution, Execution) {
        let (serial, step, tid) = (self.serial, Some(self.step), Tid(1));
        self.serial = serial.saturating_add(1);
        let [op, call, name] =
            [op, "cudaLaunchKernel", kernel].map(|it| self.writer.names().intern(it));
        let mut about = |ns: i64| ns + self.own.i64(0..3000);
        self.writer.op(OpRow {
            provenance: Default::default(),
            serial,
            parent: None,
            kind: SpanKind::Op,
            name: op,
            tid,
            step,
            start_ns: about(start_ns),
            dur_ns: Some(about(20_000)),
            status: Status::Ok,
            inputs: None,
        });
        self.writer.call(CallRow {
            serial,
            op: Some(serial),
            name: call,
            class: CallClass::Launch,
            correlation_id: Some(serial.get() as u32),
            tid,
            step,
            start_ns: about(start_ns + 5000),
            dur_ns: Some(about(4000)),
        });
        let execution = Execution {
            correlation_id: serial.get() as u32,
            device: 0,
            stream: 7,
            graph_id: 0,
            node: Default::default(),
            start_ns: about(start_ns + 15_000),
            end_ns: about(end_ns),
        };
        let attribution = Attribution {
            call: Some(serial),
            op: Some(serial),
            graph_op: None,
            step,
            origin: Origin::Op,
        };
        self.writer.kernel(KernelRow {
            attribution,
            kernel: Kernel {
                execution,
                name,
                grid: [128, 1, 1],
                block: [256, 1, 1],
                registers: 32,
                shared_memory: 0,
            },
            op_name: None,
            op_inferred: false,
        });
        (attribution, execution)
    }
}
