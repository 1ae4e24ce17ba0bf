//! Sees PyTorch's operators through a RecordFunction callback, while the collector orders it.

mod callbacks;
mod inputs;
mod libtorch;
mod linkage;
mod memory;
mod self_test;
pub mod sink;

use std::sync::atomic::Ordering::Release;
use std::thread;
use std::time::Duration;

use tracer_common::sidecar::ops::kind;
use tracer_common::sidecar::order;

use self::libtorch::{Callback, Torch};
use self::memory::Hooks;
use crate::channel::Channel;
use crate::process::{self, contain};
use crate::session::{INTERNAL_ERROR, Session};

const TICK: Duration = Duration::from_millis(10);

/// Runs until the session is no longer wanted.
pub fn run(session: &Session) {
    let outcome = contain(|| serve(session)).unwrap_or(Err(INTERNAL_ERROR.into()));
    if let Err(reason) = outcome {
        session.channel.header().refuse_observer(&reason);
    }
    // CUPTI may yet need the session.
    while session.goes_on() {
        thread::sleep(TICK);
    }
}

fn serve(session: &Session) -> Result<(), String> {
    let header = session.channel.header();
    let torch = loop {
        if !session.goes_on() {
            return Ok(());
        }
        match Torch::find()? {
            Some(torch) => break torch,
            None => thread::sleep(5 * TICK),
        }
    };
    if header.is_ordered(order::SHAPES) {
        inputs::check(torch)?;
    }
    let hooks = header
        .is_ordered(order::MEMORY)
        .then(Hooks::find)
        .transpose()?;
    process::watch_exit_before_libtorch();
    let mut switch = Switch {
        torch,
        channel: &session.channel,
        hooks,
        mapping: None,
        handle: None,
    };
    while session.goes_on() {
        match (header.is_ordered(order::OPS), switch.handle.is_some()) {
            (true, false) => switch.on()?,
            (false, true) => switch.off(),
            (true, true) => switch.hooks.iter_mut().try_for_each(Hooks::insert)?,
            (false, false) => {}
        }
        thread::sleep(TICK);
    }
    Ok(())
}

/// Dropping it switches the observer off, also after a panic.
struct Switch<'a> {
    torch: &'static Torch,
    channel: &'a Channel,
    hooks: Option<Hooks>,
    /// Outlasts a switch, so that the spans which are under way can end.
    mapping: Option<sink::Mapping>,
    handle: Option<u64>,
}

impl Switch<'_> {
    fn on(&mut self) -> Result<(), String> {
        let header = self.channel.header();
        if self.mapping.is_none() {
            self.mapping = Some(sink::Mapping::new(self.channel)?);
        }
        let every_op = header.is_ordered(order::EVERY_OP);
        let mut callback = Callback::new(callbacks::on_start, callbacks::on_end);
        callback.needs_inputs = header.is_ordered(order::SHAPES);
        callback.scopes = [every_op; _];
        callback.scopes[usize::from(libtorch::FUNCTION)] = true;
        callback.scopes[usize::from(libtorch::USER_SCOPE)] = true;
        callbacks::prepare(every_op, callback.needs_inputs);
        if let Some(hooks) = &mut self.hooks {
            hooks.insert()?;
            sink::mark(kind::MEMORY_GAP, &[]);
        }
        sink::accept_spans(true);
        // SAFETY: the self-test has passed, and our code is never unloaded.
        self.handle = Some(process::without_forks(|| unsafe {
            (self.torch.add_global)(callback)
        }));
        header.observer_ns.store(process::now_ns(), Release);
        Ok(())
    }

    fn off(&mut self) {
        let Some(handle) = self.handle.take() else {
            return;
        };
        let since_ns = process::now_ns();
        sink::accept_spans(false);
        self.hooks.iter().for_each(Hooks::remove);
        if !process::is_exiting() {
            // SAFETY: the handle is that of our callback.
            process::without_forks(|| unsafe { (self.torch.remove)(handle) });
        }
        self.channel.header().observer_ns.store(-since_ns, Release);
    }
}

impl Drop for Switch<'_> {
    fn drop(&mut self) {
        self.off();
    }
}
