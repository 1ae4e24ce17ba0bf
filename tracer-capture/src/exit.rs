//! Works out how a process ended, and whether it ran out of memory.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use tracer_process::job::Job;
use tracer_store::event::Allocation;
use tracer_store::exit::{Exit, Shortage};

/// A large process takes seconds to go after it has been killed.
const LOOK_EVERY_NS: i64 = 5_000_000_000;
/// A job that outlives a failed allocation by this long has coped with it.
const COPING_NS: i64 = 60_000_000_000;

#[derive(Default)]
pub struct ExitWatch {
    /// What the scheduler's programs saw.
    pub wait_status: Option<i32>,
    /// The latest that failed, unless a step has begun and ended since.
    pub failed: Option<Allocation>,
    /// How many processes Linux had killed for memory, at the last look and the one before.
    kills: [Option<i64>; 2],
    looked_ns: i64,
}

impl ExitWatch {
    /// To be repeated while the process lives.
    pub fn look(&mut self, now_ns: i64) {
        if now_ns - self.looked_ns >= LOOK_EVERY_NS {
            let kills = kills();
            (self.kills, self.looked_ns) = ([kills, self.kills[0].or(kills)], now_ns);
        }
    }

    pub fn conclude(&self, job: &Job, now_ns: i64) -> Exit {
        let status = job
            .wait_status()
            .or(self.wait_status)
            .map(ExitStatus::from_raw);
        let exit = Exit {
            code: status.and_then(|it| it.code()),
            signal: status.and_then(|it| it.signal()),
            ..Exit::default()
        };
        // As an exception that nobody catches ends Python, or C++.
        let has_thrown = exit.code.is_some_and(|it| it != 0) || exit.signal == Some(libc::SIGABRT);
        let failed = self.failed.filter(|it| now_ns - it.time_ns < COPING_NS);
        match failed.filter(|_| has_thrown) {
            _ if exit.signal == Some(libc::SIGKILL)
                && self.kills[1].is_some_and(|it| kills() > Some(it)) =>
            {
                Exit {
                    out_of_memory: Some(Shortage::Killed),
                    ..exit
                }
            }
            Some(failed) => Exit {
                out_of_memory: Some(failed.device.map_or(Shortage::Host, |_| Shortage::Device)),
                failed_bytes: Some(failed.bytes),
                site: failed.site,
                ..exit
            },
            None => exit,
        }
    }
}

fn kills() -> Option<i64> {
    procfs::vmstat().ok()?.get("oom_kill").copied()
}
