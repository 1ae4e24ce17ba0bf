//! Measures the recorder on a made-up training job whose CUPTI records come late and out of order.
//!
//!     cargo run --release --example throughput -- [MILLION_EVENTS [TRACE]]
//!
//! An event is a stored row. The rate is by the CPU time of the recorder alone, while the peak
//! memory includes the job's. The trace is kept if `TRACE` is given.

#[path = "../tests/join/job.rs"]
mod job;

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;
use std::{env, fs};

use job::{Job, START_NS, Settings};
use tracer_store::{Manifest, Process, Progress, Source};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> ExitCode {
    match measure() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn measure() -> Result<()> {
    let mut args = env::args().skip(1);
    let millions = args.next().map_or(Ok(10), |text| text.parse::<u64>());
    let millions = millions.map_err(|_| "MILLION_EVENTS must be a whole number, such as 10")?;
    let scratch = tempfile::tempdir()?;
    let trace = args
        .next()
        .map_or(scratch.path().join("trace"), PathBuf::from);

    let process = Process {
        rank: 0,
        pid: 4100,
        host: "made-up".into(),
        command: "throughput".into(),
        tool: "systrace",
        level: "standard",
    };
    let mut recorder = crate::job::recorder(&trace, process)?;
    for source in Source::ALL {
        recorder.source_live(source, START_NS);
    }
    recorder.begin(START_NS);
    let mut job = Job::new(Settings::default(), recorder.names());

    let mut busy_ns = 0;
    while events(recorder.progress()) < millions * 1_000_000 {
        let deliveries: Vec<_> = (0..16).map(|_| job.step()).collect();
        let start_ns = cpu_ns()?;
        for delivery in deliveries {
            delivery.record(&mut recorder)?;
        }
        busy_ns += cpu_ns()? - start_ns;
    }
    let last = job.flush();
    let job_seconds = (last.watermark_ns - START_NS) as f64 / 1e9;
    let start_ns = cpu_ns()?;
    last.record(&mut recorder)?;
    let progress = recorder.finish()?;
    Manifest::new(true).write(&trace)?;
    busy_ns += cpu_ns()? - start_ns;

    let events = events(progress) as f64;
    println!("{progress:?} in {job_seconds:.0} s of the job's time");
    println!("{:.2} million events/s", events * 1e3 / busy_ns as f64);
    println!("{:.2} bytes/event", progress.bytes as f64 / events);
    println!("{} MB peak RSS", peak_kilobytes()? / 1024);
    Ok(())
}

fn events(progress: Progress) -> u64 {
    progress.ops + progress.calls + progress.kernels
}

fn cpu_ns() -> Result<u64> {
    // The kernel brings the figure up to date when it schedules.
    std::thread::yield_now();
    first_number(&fs::read_to_string("/proc/thread-self/schedstat")?)
}

fn peak_kilobytes() -> Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    first_number(
        status
            .split_once("VmHWM:")
            .ok_or("no VmHWM in /proc/self/status")?
            .1,
    )
}

fn first_number(text: &str) -> Result<u64> {
    Ok(text.split_whitespace().next().unwrap_or_default().parse()?)
}
