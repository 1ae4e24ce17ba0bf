//! Sees the steps and operators of whichever frameworks the job loads, while the collector orders it.
//!
//! To add one, implement [`Framework`] in a module of its own and list it in [`FRAMEWORKS`]. The
//! collector must also know its library, as a `LibraryKind`.

mod calls;
mod jax;
mod local_symbols;
mod tensorflow;
mod traceme;

use std::ops::ControlFlow;
use std::sync::atomic::Ordering::Release;
use std::thread;
use std::time::Duration;

use tracer_common::sidecar::{Header, order, tier};

use crate::process::{self, contain};
use crate::session::{INTERNAL_ERROR, Session};
use crate::{image, sink, stacks, torch};

const TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Off,
    /// Only what marks steps, and PyTorch's annotations.
    Steps,
    Working,
    Every,
}

/// A framework that the job has loaded. Dropping it leaves the job as it was.
pub trait Framework {
    /// Records what `level` asks for from now on. It is called every few milliseconds. An error
    /// hands the whole capture over to the uprobes, so what is merely missing goes into `standing`.
    fn arrange(&mut self, level: Level, standing: &mut Standing) -> Result<(), String>;

    /// Finds another way in, after [`Self::arrange`] has failed for `reason`.
    fn recover(&mut self, reason: String) -> Result<(), String> {
        Err(reason)
    }
}

/// For how long a passing interruption is shown, so that the collector sees it.
const SHOWN_TICKS: u8 = 6;

/// What the frameworks have to tell the collector.
#[derive(Default)]
pub struct Standing {
    /// This one they are told: `TraceMe` is to come on though no program has run.
    pub is_expecting: bool,
    pub is_observer: bool,
    /// Whether spans may come after their end.
    pub has_late_spans: bool,
    /// Whether some operators are missing for now.
    pub is_interrupted: bool,
    pub warnings: Vec<String>,
}

/// `None` if the job has not loaded the framework.
pub type Entered<'a> = Result<Option<Box<dyn Framework + 'a>>, String>;

/// How to enter each, and how a forked child leaves it.
type Module = (fn(&Header) -> Entered<'_>, fn());

const FRAMEWORKS: [Module; 3] = [
    (tensorflow::enter, tensorflow::leave_child),
    (jax::enter, jax::leave_child),
    (torch::enter, torch::leave_child),
];

/// Runs until the session is no longer wanted.
pub fn run(session: &Session) {
    let outcome = contain(|| serve(session)).unwrap_or(Err(INTERNAL_ERROR.into()));
    if let Err(reason) = outcome {
        session.channel.header().refuse_torch(&reason);
    }
    // CUPTI may yet need the session.
    while session.goes_on() {
        thread::sleep(TICK);
    }
}

/// Runs in a forked child, which is not traced, and so is to pay nothing.
pub fn leave_child() {
    sink::shut();
    stacks::shut();
    calls::set_level(Level::Off);
    FRAMEWORKS.iter().for_each(|(_, leave)| leave());
}

fn serve(session: &Session) -> Result<(), String> {
    let header = session.channel.header();
    // Outlasts the rest, so that the spans which are under way can end.
    let _mapping;
    let mut loaded = Loaded::default();
    while loaded.all().next().is_none() {
        if !session.goes_on() {
            return Ok(());
        }
        if !(header.is_ordered(order::STEPS) && loaded.look(header)?) {
            thread::sleep(5 * TICK);
        }
    }
    _mapping = sink::Mapping::new(&session.channel)?;
    let mut switch = Switch {
        header,
        level: Level::Off,
        is_interrupted: false,
        lasts_ticks: 0,
        looked_ns: process::now_ns(),
        warnings: String::new(),
    };
    while session.goes_on() && header.is_ordered(order::STEPS) {
        loaded.look(header)?;
        switch.obey(&mut loaded)?;
        thread::sleep(TICK);
    }
    Ok(())
}

#[derive(Default)]
struct Loaded<'a> {
    frameworks: [Option<Box<dyn Framework + 'a>>; FRAMEWORKS.len()],
    /// How many libraries had been loaded at the last look.
    loads: Option<u64>,
}

impl<'a> Loaded<'a> {
    /// Enters those that the job has loaded since the last look. Returns whether there are any.
    fn look(&mut self, header: &'a Header) -> Result<bool, String> {
        // A child that is forked while we hold the loader's list would never get it.
        let count = || image::visit(|first| ControlFlow::Break(first.epoch().loads));
        let loads = process::without_forks(count);
        if std::mem::replace(&mut self.loads, loads) != loads {
            for (framework, (enter, _)) in self.frameworks.iter_mut().zip(FRAMEWORKS) {
                if framework.is_none() {
                    *framework = enter(header)?;
                }
            }
        }
        Ok(self.all().next().is_some())
    }

    fn all(&mut self) -> impl Iterator<Item = &mut Box<dyn Framework + 'a>> {
        self.frameworks.iter_mut().flatten()
    }
}

/// Keeps the collector told of the level. Dropping it ends the recording, also after a panic.
struct Switch<'a> {
    header: &'a Header,
    level: Level,
    is_interrupted: bool,
    /// For how many more ticks that stays as it is.
    lasts_ticks: u8,
    looked_ns: i64,
    /// A line for each that has been given.
    warnings: String,
}

impl Switch<'_> {
    fn obey(&mut self, loaded: &mut Loaded) -> Result<(), String> {
        let level = match self.header.is_ordered(order::OPS) {
            false => Level::Steps,
            true if self.header.is_ordered(order::EVERY_OP) => Level::Every,
            true => Level::Working,
        };
        // The collector is never told of more than is on.
        self.to(level.min(self.level));
        stacks::arrange(self.header, level > Level::Steps);
        calls::set_level(level);
        let mut standing = Standing {
            is_expecting: self.header.is_ordered(order::AT_ONCE),
            ..Standing::default()
        };
        for framework in loaded.all() {
            if let Err(reason) = framework.arrange(level, &mut standing) {
                self.to(Level::Off);
                return framework.recover(reason);
            }
        }
        self.tell(&standing);
        self.to(level);
        let tier = match standing.is_observer {
            true => tier::OBSERVER,
            false => tier::STUBS,
        };
        self.header.tier.store(tier, Release);
        Ok(())
    }

    fn to(&mut self, level: Level) {
        let had_ops = std::mem::replace(&mut self.level, level) > Level::Steps;
        if had_ops != (level > Level::Steps) {
            self.header.ops_ns.store(since_now(!had_ops), Release);
        }
    }

    fn tell(&mut self, standing: &Standing) {
        let header = self.header;
        let had_late_spans = (header.has_late_spans).swap(standing.has_late_spans.into(), Release);
        let looked_ns = std::mem::replace(&mut self.looked_ns, process::now_ns());
        // `TraceMe` comes on after a framework's first call, so it has missed what ran since the
        // last look.
        let has_come_late = standing.has_late_spans && had_late_spans == 0;
        if has_come_late && self.level > Level::Steps && !self.is_interrupted {
            (self.is_interrupted, self.lasts_ticks) = (true, SHOWN_TICKS);
            header.interrupted_ns.store(looked_ns, Release);
        }
        self.lasts_ticks = self.lasts_ticks.saturating_sub(1);
        if self.is_interrupted != standing.is_interrupted && self.lasts_ticks == 0 {
            self.is_interrupted = standing.is_interrupted;
            (header.interrupted_ns).store(since_now(self.is_interrupted), Release);
        }
        for warning in &standing.warnings {
            if !self.warnings.contains(warning) {
                self.warnings.extend([warning, "\n"]);
                header.set_warnings(&self.warnings);
            }
        }
    }
}

impl Drop for Switch<'_> {
    fn drop(&mut self) {
        self.to(Level::Off);
        self.header.has_late_spans.store(0, Release);
        calls::set_level(Level::Off);
        stacks::shut();
    }
}

/// The time, negated for something that has just gone off.
fn since_now(is_on: bool) -> i64 {
    process::now_ns() * if is_on { 1 } else { -1 }
}
