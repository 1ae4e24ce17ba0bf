//! Ctrl-C and its kin. The first ends the capture in good order, and a second ends the tracer at
//! once.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use procfs::process::Process;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use signal_hook::{flag, low_level};

use crate::console::say;

static SAVE_REQUESTS: AtomicU64 = AtomicU64::new(0);

#[derive(Clone)]
pub struct Interrupt {
    raised: Arc<AtomicBool>,
    dismissed: Arc<AtomicBool>,
    /// Those that were ignored when systrace started.
    ignored: Vec<i32>,
}

impl Interrupt {
    pub fn catch() -> io::Result<Self> {
        let signals = [SIGINT, SIGTERM, SIGHUP];
        let ignored: Vec<_> = signals.into_iter().filter(|&it| is_ignored(it)).collect();
        let [raised, was_signalled] = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
        flag::register(end_signal(), Arc::clone(&raised))?;
        for signal in signals {
            // nohup means it. A script's `&` ignores SIGINT too, but `kill -INT` must still work.
            if signal != SIGHUP || !ignored.contains(&signal) {
                flag::register_conditional_default(signal, Arc::clone(&was_signalled))?;
                flag::register(signal, Arc::clone(&was_signalled))?;
                flag::register(signal, Arc::clone(&raised))?;
            }
        }
        let dismissed = Arc::default();
        Ok(Self {
            raised,
            dismissed,
            ignored,
        })
    }

    /// As [`Self::catch`]. If the capture `saves` windows, SIGUSR1 asks for one.
    pub fn for_capture(saves: bool) -> io::Result<Self> {
        let mut interrupt = Self::catch()?;
        if saves {
            interrupt
                .ignored
                .extend(is_ignored(SIGUSR1).then_some(SIGUSR1));
            let count = || _ = SAVE_REQUESTS.fetch_add(1, Ordering::Relaxed);
            // SAFETY: an atomic addition is safe in a handler.
            unsafe { low_level::register(SIGUSR1, count) }?;
            say(&format!(
                "slow steps, hangs and crashes will be saved; to save any moment, run `kill -USR1 {}`",
                std::process::id()
            ));
        }
        Ok(interrupt)
    }

    pub fn is_raised(&self) -> bool {
        self.raised.load(Ordering::Relaxed) || self.is_dismissed()
    }

    /// One that [`Self::dismiss`] raises alone.
    pub fn for_one_session(&self) -> Self {
        let dismissed = Arc::default();
        Self {
            dismissed,
            ..self.clone()
        }
    }

    pub fn dismiss(&self) {
        self.dismissed.store(true, Ordering::Relaxed);
    }

    pub fn is_dismissed(&self) -> bool {
        self.dismissed.load(Ordering::Relaxed)
    }

    /// Has the command ignore what it would have inherited as ignored.
    pub fn spare(&self, command: &mut Command) {
        let ignored = self.ignored.clone();
        // SAFETY: the closure only calls `signal`, which is safe between fork and exec.
        unsafe {
            command.pre_exec(move || {
                for &signal in &ignored {
                    libc::signal(signal, libc::SIG_IGN);
                }
                Ok(())
            });
        }
    }
}

/// How often SIGUSR1 has come.
pub fn save_requests() -> u64 {
    SAVE_REQUESTS.load(Ordering::Relaxed)
}

/// The waiter's way to end the capture. It never counts as a second signal.
pub fn end_signal() -> i32 {
    libc::SIGRTMIN()
}

pub fn is_ignored(signal: i32) -> bool {
    let status = Process::myself().and_then(|myself| myself.status());
    status.is_ok_and(|status| status.sigign >> (signal - 1) & 1 != 0)
}
