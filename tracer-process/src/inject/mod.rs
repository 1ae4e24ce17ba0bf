//! Loads a library into a running process without harming it.
//!
//! One thread is stopped at a safe point and sent through a trampoline, which starts a new thread
//! and then puts every register back by itself. The stop lasts no longer than that one change of
//! registers, so the job never depends on the tracer being alive. The new thread does the rest.

mod alarm;
mod handover;
mod safe_point;
mod seccomp;
mod threads;
mod tracee;
mod trampoline;

use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::{Context, Result, bail, ensure};

pub use self::handover::Guest;
use self::safe_point::Unsafe;
pub use self::seccomp::check_filter;
use self::tracee::Tracee;
use self::trampoline::{Nonce, Trampoline};
use crate::job::Job;
use crate::job::memory::Memory;
use crate::job::modules::Modules;

/// How long to look for a thread at a safe point.
const SEARCH_LIMIT: Duration = Duration::from_secs(5);
/// How long one survey of the job's libraries is used.
const SURVEY_LIFE: Duration = Duration::from_millis(500);

const REMEDY: &str = "start the job with `systrace -- COMMAND`, or pass --no-inject to trace it \
                      without device activity";

/// Starts a thread in the process, which waits for a library.
pub fn enter(job: &Job) -> Result<Guest> {
    let (pid, memory) = (job.pid(), Memory::open(job)?);
    threads::check_process(pid)?;
    let nonce = Nonce::new();
    let start = Instant::now();
    let mut obstacle = Unsafe::NoThread;
    let mut attempts = 0;
    while start.elapsed() < SEARCH_LIMIT {
        ensure!(!job.has_exited(), "process {pid} has exited");
        let modules = Modules::survey(pid, &memory)?;
        let Some(trampoline) = Trampoline::plan(&modules)? else {
            obstacle = Unsafe::InLoader;
            thread::sleep(Duration::from_millis(10));
            continue;
        };
        let surveyed = Instant::now();
        while surveyed.elapsed() < SURVEY_LIFE {
            let candidates = threads::candidates(pid)?;
            if !candidates.is_empty() {
                let tid = candidates[attempts % candidates.len()];
                attempts += 1;
                match on_new_thread(|| divert(job, tid, &modules, &trampoline, nonce))? {
                    Ok(()) => return Guest::meet(pid, memory, nonce, trampoline.glibc),
                    Err(reason) => obstacle = reason,
                }
            }
            // The job gets most of the time, and moves on to somewhere else.
            thread::sleep(Duration::from_millis(1));
        }
    }
    bail!("no thread of process {pid} came to a safe point ({obstacle}); try again, {REMEDY}")
}

/// Only a stopped thread can be detached, but the kernel lets go of any when its tracer thread ends.
fn on_new_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let _alarm = alarm::set()?;
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, work);
        let result = thread.context("cannot start a thread")?.join();
        result.unwrap_or_else(|panic| panic::resume_unwind(panic))
    })
}

/// Sends the thread through the trampoline if it is at a safe point. The inner error is worth
/// another try, and the outer one is not.
fn divert(
    job: &Job,
    tid: u32,
    modules: &Modules,
    trampoline: &Trampoline,
    nonce: Nonce,
) -> Result<Result<(), Unsafe>> {
    let tracee = match Tracee::stop(tid) {
        Ok(tracee) => tracee,
        Err(reason) => return Ok(Err(reason)),
    };
    // The thread may have ended, and its id gone to another process.
    let status = threads::Status::read(tid).ok();
    let is_the_jobs = |it: &threads::Status| it.field("Tgid") == job.pid().to_string();
    let Some(status) = status.filter(|it| is_the_jobs(it) && !job.has_exited()) else {
        return Ok(Err(Unsafe::NoThread));
    };
    if status.has_shadow_stack() {
        bail!("the job uses a shadow stack, which forbids injection; {REMEDY}");
    }
    if let Err(reason) = safe_point::check(modules, &tracee.registers) {
        return Ok(Err(reason));
    }
    seccomp::check(&tracee, &status).map_err(|cause| anyhow::anyhow!("{cause}; {REMEDY}"))?;
    trampoline.send(tracee, modules.memory, nonce)?;
    Ok(Ok(()))
}
