//! Prints a trace's summary, then the time and the memory that it took.
//!
//! `cargo run --release --example summary TRACE`

use std::path::Path;
use std::time::Instant;
use std::{env, fs};

use anyhow::{Context, Result};
use tracer_query::Trace;

fn main() -> Result<()> {
    let path = env::args_os().nth(1).context("usage: summary TRACE")?;
    let started = Instant::now();
    println!("{}", Trace::open(Path::new(&path))?.summary()?);
    println!("Took {:.2?}", started.elapsed());
    // The peak includes the program's own code, which is most of `RssFile`.
    for line in fs::read_to_string("/proc/self/status")?.lines() {
        if line.starts_with("VmHWM") || line.starts_with("RssFile") {
            println!("{line}");
        }
    }
    Ok(())
}
