//! Names the ops of an unprobed step's kernels, after a probed step that launched the same ones.
//!
//! CUPTI never says that a step's kernels have all come, so they are held until the step has been
//! quiet for a while. One that matches no probed step waits longer, for its kernels or its model.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashSet;
use tracer_store::event::{CallClass, NameId};
use tracer_store::rows::{
    CallRow, CollectiveRow, CopyRow, KernelRow, MemoryRow, OpRow, Origin, Serial, Sink, StepRow,
    SystemRow,
};

const QUIET_NS: i64 = 3_000_000_000;
const PATIENCE_NS: i64 = 30_000_000_000;
const ROUND_NS: i64 = 250_000_000;
/// How many kernels and launches are held, together, and how many steps.
const MAX_HELD: usize = 400_000;
const MAX_STEPS: usize = 1 << 15;
/// How many kernels the models have together, and how many models there are.
const MAX_MODELLED: usize = 200_000;
const MAX_MODELS: usize = 256;

/// A kernel's name, grid, block and shared memory.
type Shape = (NameId, [u32; 3], [u32; 3], u32);
type Cause = (Option<NameId>, Origin);

#[derive(Clone)]
struct Model {
    shapes: Vec<Shape>,
    /// `None` once two probed steps have disagreed.
    causes: Option<Vec<Cause>>,
}

#[derive(Clone, Default)]
struct Step {
    /// Known once the step has ended.
    probed: Option<bool>,
    kernels: Vec<KernelRow>,
    launches: Vec<Serial>,
    /// Whether a launch has no record, so that its kernel cannot be found.
    has_gap: bool,
    first_news_ns: i64,
    last_news_ns: i64,
    /// Whether it is in order and lacks no kernel, unless there has been news since that was seen.
    is_complete: Option<bool>,
    /// How many models had been learned when it last failed to match.
    tried: Option<u64>,
}

impl Step {
    fn weight(&self) -> usize {
        self.kernels.len() + self.launches.len()
    }

    fn check(&mut self) -> bool {
        *self.is_complete.get_or_insert_with(|| {
            // Ids rise from launch to launch, and may wrap.
            let first = self
                .kernels
                .first()
                .map_or(0, |row| row.kernel.execution.correlation_id);
            self.kernels.sort_by_key(|row| {
                let execution = row.kernel.execution;
                (
                    execution.correlation_id.wrapping_sub(first) as i32,
                    execution.start_ns,
                )
            });
            let calls = self.kernels.iter().filter_map(|row| row.attribution.call);
            let calls: FxHashSet<_> = calls.collect();
            !self.has_gap && self.launches.iter().all(|call| calls.contains(call))
        })
    }

    fn shapes(&self) -> impl Iterator<Item = Shape> {
        let kernels = self.kernels.iter().map(|row| &row.kernel);
        kernels.map(|kernel| (kernel.name, kernel.grid, kernel.block, kernel.shared_memory))
    }

    fn matches(&self, model: &Model) -> bool {
        self.kernels.len() == model.shapes.len() && self.shapes().eq(model.shapes.iter().copied())
    }
}

#[derive(Clone, Default)]
pub struct Inference {
    steps: BTreeMap<u32, Step>,
    /// Every step before this has been written.
    first_held: u32,
    weight: usize,
    /// The one that a probed step confirmed last is last.
    models: VecDeque<Model>,
    learned: u64,
    now_ns: i64,
    round_ns: i64,
}

impl Inference {
    /// A sink that holds kernels back, and gives the other rows to `sink`.
    pub fn before<'a, S: Sink>(&'a mut self, sink: &'a mut S) -> impl Sink {
        Tap {
            inference: self,
            sink,
        }
    }

    /// How many kernels are held.
    pub fn held(&self) -> usize {
        self.steps.values().map(|step| step.kernels.len()).sum()
    }

    pub fn advance(&mut self, now_ns: i64, sink: &mut impl Sink) {
        self.now_ns = self.now_ns.max(now_ns);
        if self.now_ns - self.round_ns < ROUND_NS && !self.is_crowded() {
            return;
        }
        self.round_ns = self.now_ns;
        self.learn(if self.is_crowded() {
            i64::MAX
        } else {
            self.now_ns - QUIET_NS
        });
        while let Some((number, mut step)) = self.steps.pop_first() {
            let is_overdue = self.is_crowded() || self.now_ns - step.first_news_ns > PATIENCE_NS;
            let is_quiet = self.now_ns - step.last_news_ns >= QUIET_NS;
            let is_settled = (is_quiet || is_overdue) && self.settle(&mut step);
            if !is_settled && !is_overdue {
                self.steps.insert(number, step);
                break;
            }
            self.write(number, step, sink);
        }
    }

    pub fn finish(&mut self, sink: &mut impl Sink) {
        self.learn(i64::MAX);
        while let Some((number, mut step)) = self.steps.pop_first() {
            self.settle(&mut step);
            self.write(number, step, sink);
        }
    }

    fn is_crowded(&self) -> bool {
        self.weight > MAX_HELD || self.steps.len() > MAX_STEPS
    }

    /// Makes models of the probed steps that have had no news since `quiet_ns`.
    fn learn(&mut self, quiet_ns: i64) {
        for step in self.steps.values_mut() {
            let is_new = step.probed == Some(true) && step.is_complete.is_none();
            if !is_new || step.last_news_ns > quiet_ns || !step.check() {
                continue;
            }
            let causes = step
                .kernels
                .iter()
                .map(|row| (row.op_name, row.attribution.origin));
            let causes: Vec<_> = causes.collect();
            let known = self.models.iter().position(|model| step.matches(model));
            let model = match known.and_then(|index| self.models.remove(index)) {
                Some(model) => Model {
                    causes: model.causes.filter(|known| *known == causes),
                    shapes: model.shapes,
                },
                None => Model {
                    shapes: step.shapes().collect(),
                    causes: Some(causes),
                },
            };
            self.models.push_back(model);
            self.learned += 1;
            let size =
                |models: &VecDeque<Model>| models.iter().map(|m| m.shapes.len()).sum::<usize>();
            while self.models.len() > MAX_MODELS || size(&self.models) > MAX_MODELLED {
                self.models.pop_front();
            }
        }
    }

    /// Names what it can, and says whether waiting would gain nothing more.
    fn settle(&self, step: &mut Step) -> bool {
        let Some(probed) = step.probed else {
            return false;
        };
        if !step.check() || step.tried == Some(self.learned) {
            return false;
        }
        if probed {
            return true;
        }
        let Some(model) = self.models.iter().rfind(|model| step.matches(model)) else {
            step.tried = Some(self.learned);
            return false;
        };
        for (row, &(name, origin)) in step.kernels.iter_mut().zip(model.causes.iter().flatten()) {
            if row.op_name.is_none() {
                (row.op_name, row.op_inferred) = (name, name.is_some());
                row.attribution.origin = row.attribution.origin.min(origin);
            }
        }
        true
    }

    fn write(&mut self, number: u32, step: Step, sink: &mut impl Sink) {
        self.first_held = number.saturating_add(1);
        self.weight -= step.weight();
        step.kernels.into_iter().for_each(|row| sink.kernel(row));
    }

    /// The step that there is news of, unless it has been written.
    fn touch(&mut self, number: Option<u32>, weight: usize) -> Option<&mut Step> {
        let number = number.filter(|&number| number >= self.first_held)?;
        self.weight += weight;
        let step = self.steps.entry(number).or_insert_with(|| Step {
            first_news_ns: self.now_ns,
            ..Step::default()
        });
        (step.last_news_ns, step.is_complete, step.tried) = (self.now_ns, None, None);
        Some(step)
    }
}

struct Tap<'a, S> {
    inference: &'a mut Inference,
    sink: &'a mut S,
}

impl<S: Sink> Sink for Tap<'_, S> {
    fn op(&mut self, row: OpRow) {
        self.sink.op(row);
    }

    fn call(&mut self, row: CallRow) {
        // A graph may hold no kernel, so only a plain launch owes one.
        if row.class == CallClass::Launch
            && let Some(step) = self.inference.touch(row.step, 1)
        {
            step.launches.push(row.serial);
            step.has_gap |= row.correlation_id.is_none();
        }
        self.sink.call(row);
    }

    fn kernel(&mut self, row: KernelRow) {
        match self.inference.touch(row.attribution.step, 1) {
            Some(step) => step.kernels.push(row),
            None => self.sink.kernel(row),
        }
    }

    fn copy(&mut self, row: CopyRow) {
        self.sink.copy(row);
    }

    fn step(&mut self, row: StepRow) {
        if let Some(step) = self.inference.touch(Some(row.step), 0) {
            step.probed = Some(row.probed);
        }
        self.sink.step(row);
    }

    fn memory(&mut self, row: MemoryRow) {
        self.sink.memory(row);
    }

    fn system(&mut self, row: SystemRow) {
        self.sink.system(row);
    }

    fn collective(&mut self, row: CollectiveRow) {
        self.sink.collective(row);
    }
}
