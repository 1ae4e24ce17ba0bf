//! Two traces side by side. `steps` picks what counts, `sweep` sums it, `change` and `noise` judge
//! it, and `words` and `page` say it, for `layout` or `markdown`.
//! `kernels` compares two runs of Nsight Compute instead.

mod change;
mod code;
mod gate;
mod kernels;
mod layout;
mod markdown;
mod noise;
mod page;
mod side;
mod steps;
mod sweep;
mod tail;
mod words;

use std::io::Write;
use std::path::Path;
use std::{panic, thread};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use tracer_query::engine::{Budget, Engine};
use tracer_query::parts::Snapshot;
use tracer_query::text::{percent, ratio};
use tracer_query::{Trace, kernel_kinds};
use tracer_store::rows::{Label, StepPhase};

use self::change::{CHANCE, Change, Presence};
use self::code::{CodeTotals, Peak, Peaks};
pub use self::gate::{Gate, GateOutcome};
pub use self::kernels::KernelDiff;
pub use self::layout::DiffPage;
use self::noise::Batches;
use self::side::Side;
use self::steps::{Quantity, Step, Steps};
use self::sweep::{ByName, Operators, Totals};

/// A change of less than this share of a step is negligible.
const FLOOR: f64 = 0.001;
const PHASES: [StepPhase; 3] = [StepPhase::Prefill, StepPhase::Mixed, StepPhase::Decode];
/// Sides whose shares of decode steps differ by more than this had another load.
const SAME_LOAD: f64 = 0.02;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Unit {
    Step,
    /// When a side has no steps.
    Trace,
}

/// What changed from A to B. `None` stands for what could not be compared.
#[derive(Debug, Serialize)]
pub struct Diff {
    conclusion: String,
    pub gate: Option<Gate>,
    pub warnings: Vec<String>,
    /// What was left out, and why.
    notes: Vec<String>,
    a: Side,
    b: Side,
    per: Unit,
    step_time: Option<Change>,
    /// From the first row to the last, in place of `step_time`.
    recorded_time: Option<Change>,
    busy_time: Option<Change>,
    memory_peaks: Vec<Peak>,
    #[serde(flatten)]
    lists: Lists,
}

#[derive(Debug, Serialize)]
struct Lists {
    /// They add up to the step.
    parts: Option<Vec<Change>>,
    ranks: Option<Vec<Change>>,
    phases: Option<Vec<Change>>,
    ops_on_device: Option<Vec<Change>>,
    ops_on_host: Option<Vec<Change>>,
    categories: Option<Vec<Change>>,
    kernels: Option<Vec<Change>>,
    layers: Option<Vec<Change>>,
    lines_on_device: Option<Vec<Change>>,
    lines_on_host: Option<Vec<Change>>,
}

impl Diff {
    /// Each trace comes with the name to show for it. `limit` asks for a gate: 0.05 is 5%.
    pub fn of(a: (&Trace, &Path), b: (&Trace, &Path), limit: Option<f64>) -> Result<Self> {
        let (mut a, mut b) = (Input::open(a)?, Input::open(b)?);
        let has_steps = a.side.steps > 0 && b.side.steps > 0;
        let per = if has_steps { Unit::Step } else { Unit::Trace };
        let is_alike = a.side.is_recorded_like(&b.side);
        let operators = if is_alike {
            Operators::All
        } else {
            Operators::Working
        };
        thread::scope(|scope| {
            let of_b = scope.spawn(|| b.measure(per, operators));
            let of_a = a.measure(per, operators);
            of_a.and(of_b.join().unwrap_or_else(|it| panic::resume_unwind(it)))
        })?;
        let pair = Pair([&a, &b]);

        let mut time = match per {
            Unit::Step => step_time(
                "Step time",
                pair.0.map(|it| it.steps.ranks.values().flatten()),
            ),
            Unit::Trace => pair.compare("Recorded time", Quantity::Time, |it| &it.extent),
        };
        let floor_ns = FLOOR * time.a_ns.max(time.b_ns);
        time.judge(CHANCE, floor_ns);
        let mut notes = Vec::new();
        let mut lists = pair.lists(per, &mut notes);
        let family = [
            &mut lists.parts,
            &mut lists.ranks,
            &mut lists.phases,
            &mut lists.ops_on_device,
            &mut lists.ops_on_host,
            &mut lists.categories,
            &mut lists.kernels,
        ];
        change::rank(&mut Vec::from_iter(family.into_iter().flatten()), floor_ns);
        // The same time again, so a family of its own.
        let family = [
            &mut lists.layers,
            &mut lists.lines_on_device,
            &mut lists.lines_on_host,
        ];
        change::rank(&mut Vec::from_iter(family.into_iter().flatten()), floor_ns);
        let busy_time = lists.categories.is_some().then(|| {
            let mut busy = pair.compare("Device busy time", Quantity::Device, |it| {
                &it.totals.busy.ns
            });
            busy.judge(CHANCE, floor_ns);
            busy
        });
        if !is_alike && lists.ops_on_host.is_some() {
            notes.push(
                "Only the operators that every tool and level records are compared. The time of a \
                 wrapper, a view or a vendor's span goes to the operator around it."
                    .to_owned(),
            );
        }

        let mut warnings = side::warnings(&a.side, &b.side);
        warnings.extend(lists.phases.as_ref().and_then(|_| pair.other_load()));
        for (label, orphans) in [("A", a.totals.orphans), ("B", b.totals.orphans)] {
            if orphans > 0 && lists.ops_on_device.is_some() {
                warnings.push(format!(
                    "the op of {orphans} kernels and copies of {label} was not found, \
                     so they are under {}",
                    sweep::NO_OPERATOR
                ));
            }
        }
        let (step_time, recorded_time) = match per {
            Unit::Step => (Some(time), None),
            Unit::Trace => (None, Some(time)),
        };
        let mut diff = Self {
            conclusion: String::new(),
            gate: limit.map(|limit| Gate::new(limit, step_time.as_ref(), &a.side, &b.side)),
            memory_peaks: code::compare(&a.peaks, &b.peaks),
            warnings,
            notes,
            a: a.side,
            b: b.side,
            per,
            step_time,
            recorded_time,
            busy_time,
            lists,
        };
        diff.conclusion = words::conclusion(&diff);
        Ok(diff)
    }

    pub fn write_json(&self, out: &mut impl Write) -> Result<()> {
        crate::write_json(self, out)
    }
}

/// A side while it is being measured.
struct Input {
    trace: Snapshot,
    side: Side,
    steps: Steps,
    totals: Totals,
    code: CodeTotals,
    peaks: Peaks,
    categories: ByName,
    extent: Batches,
}

impl Input {
    fn open((trace, name): (&Trace, &Path)) -> Result<Self> {
        let read = || -> Result<_> {
            let snapshot = trace.snapshot()?;
            let engine = Engine::new(&snapshot, Budget::FRUGAL)?;
            let steps = Steps::of(&snapshot, &engine)?;
            Ok(Self {
                side: Side::of(name, trace, &engine, &steps)?,
                trace: snapshot,
                steps,
                totals: Totals::default(),
                code: CodeTotals::default(),
                peaks: code::peaks(&engine)?,
                categories: ByName::default(),
                extent: Batches::default(),
            })
        };
        read().with_context(|| format!("cannot compare {name:?}"))
    }

    fn measure(&mut self, per: Unit, operators: Operators) -> Result<()> {
        let steps = (per == Unit::Step).then_some(&self.steps);
        self.totals = Totals::of(&self.trace, steps, operators)?;
        self.code = CodeTotals::of(&self.trace, steps)?;
        if per == Unit::Trace {
            let extents = &self.totals.extents;
            ensure!(
                !extents.is_empty(),
                "{:?} has no ops and no device work, and a side has no steps, so there is nothing \
                 to compare; `systrace report` says what a trace lacks",
                self.side.name
            );
            self.extent[0] = extents.values().map(|&ns| ns as f64).sum();
            let mut ranks = Batches::default();
            ranks[0] = extents.len() as f64;
            self.steps.sizes = [ranks; 4];
        }
        for (name, tally) in self.totals.kernels.seen() {
            let of_copy = self.totals.copies.get(name).copied();
            let category = of_copy.unwrap_or_else(|| kernel_kinds::category(name));
            self.categories.entry(category).absorb(tally, 1.0);
        }
        Ok(())
    }
}

struct Pair<'a>([&'a Input; 2]);

impl<'a> Pair<'a> {
    fn sizes(&self, quantity: Quantity) -> [&Batches; 2] {
        self.0.map(|it| &it.steps.sizes[quantity as usize])
    }

    fn compare(
        &self,
        name: &str,
        quantity: Quantity,
        sums: fn(&'a Input) -> &'a Batches,
    ) -> Change {
        Change::new(name, self.0.map(sums), self.sizes(quantity))
    }

    fn other_load(&self) -> Option<String> {
        let [a, b] = self.0.map(|it| {
            let decodes = it.steps.of_phase(StepPhase::Decode).count();
            ratio(
                decodes as i64,
                it.steps.ranks.values().flatten().count() as i64,
            )
        });
        ((a - b).abs() > SAME_LOAD).then(|| {
            format!(
                "{} of A's steps decode and {} of B's, which moves the mean step by itself, so \
                 compare the phases",
                percent(a),
                percent(b)
            )
        })
    }

    /// Fails with the sides that have nothing to list, since there the truth is unknown, not zero.
    fn list(
        &self,
        quantity: Quantity,
        of: fn(&'a Input) -> &'a ByName,
    ) -> Result<Vec<Change>, &str> {
        match self.0.map(|it| of(it).seen().is_empty()) {
            [true, true] => Err("neither side has"),
            [true, _] => Err("only B has"),
            [_, true] => Err("only A has"),
            _ => Ok(Change::by_name(self.0.map(of), self.sizes(quantity))),
        }
    }

    fn lists(&self, per: Unit, notes: &mut Vec<String>) -> Lists {
        let [a, b] = self.0;
        let ops_on_host = self.list(Quantity::Ops, |it| &it.totals.ops_on_host);
        let categories = self.list(Quantity::Device, |it| &it.categories);
        let place = if per == Unit::Step {
            " in whole steps"
        } else {
            ""
        };
        if let Err(who) = ops_on_host {
            notes.push(format!("Operators are not compared: {who} any{place}."));
        }
        if let Err(who) = categories {
            notes.push(format!("Device work is not compared: {who} any{place}."));
        }

        let mut kernels = self.list(Quantity::Device, |it| &it.totals.kernels).ok();
        let is_foreign = a.side.tool != b.side.tool || a.side.devices != b.side.devices;
        let is_copy = |it: &Change| {
            self.0
                .iter()
                .any(|side| side.totals.copies.contains_key(&it.name))
        };
        let barely_meet = |kernels: &mut Vec<Change>| {
            let count = |presence| {
                let named = kernels.iter().filter(|it| !is_copy(it));
                named.filter(|it| it.presence == presence).count()
            };
            3 * count(Presence::Both) < count(Presence::New).min(count(Presence::Vanished))
        };
        if is_foreign && kernels.take_if(barely_meet).is_some() {
            notes.push(
                "Kernels are compared by category alone: few names are on both sides.".into(),
            );
        }

        let shared = a.steps.ranks.iter().filter_map(|(rank, of_a)| {
            let of_b = b.steps.ranks.get(rank)?;
            Some(step_time(
                &format!("rank {rank}"),
                [of_a.iter(), of_b.iter()],
            ))
        });
        let phases = PHASES.into_iter().filter_map(|phase| {
            let is_shared = self
                .0
                .iter()
                .all(|it| it.steps.of_phase(phase).next().is_some());
            is_shared.then(|| step_time(phase.text(), self.0.map(|it| it.steps.of_phase(phase))))
        });
        let ops_on_device = self.list(Quantity::OpsAndDevice, |it| &it.totals.ops_on_device);
        let parts = self.list(Quantity::Time, |it| &it.steps.parts);
        // Another tool names layers and lines in another way.
        let of_code = |quantity, of| {
            self.list(quantity, of)
                .ok()
                .filter(|_| a.side.tool == b.side.tool)
        };
        let of_layers = categories
            .as_ref()
            .map_or(Quantity::Ops, |_| Quantity::OpsAndDevice);
        let [a_has_work, b_has_work] = self.0.map(|it| !it.categories.seen().is_empty());
        Lists {
            layers: of_code(of_layers, |it| &it.code.layers).filter(|_| a_has_work == b_has_work),
            lines_on_device: of_code(Quantity::OpsAndDevice, |it| &it.code.lines_on_device),
            lines_on_host: of_code(Quantity::Ops, |it| &it.code.lines_on_host),
            parts: parts.ok().filter(|_| per == Unit::Step),
            ranks: Some(shared.collect::<Vec<_>>()).filter(|ranks| ranks.len() > 1),
            phases: Some(phases.collect::<Vec<_>>()).filter(|it| !it.is_empty()),
            ops_on_device: ops_on_device.ok().filter(|_| ops_on_host.is_ok()),
            ops_on_host: ops_on_host.ok(),
            categories: categories.ok(),
            kernels,
        }
    }
}

fn step_time<'a>(name: &str, sides: [impl Iterator<Item = &'a Step>; 2]) -> Change {
    let [a, b] = sides.map(|steps| {
        let (mut sums, mut sizes) = (Batches::default(), Batches::default());
        for step in steps {
            if let Some(batch) = step.place.batch(Quantity::Time) {
                sums[batch] += step.dur_ns as f64;
                sizes[batch] += 1.0;
            }
        }
        (sums, sizes)
    });
    Change::new(name, [&a.0, &b.0], [&a.1, &b.1])
}
