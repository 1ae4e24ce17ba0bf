//! A made-up Python job, with the true times of its steps.

use std::ops::Range;
use std::sync::Arc;

use tracer_join::{CallStackBuilder, PythonCall};
use tracer_store::event::Tid;
use tracer_store::rows::{StepPhase, StepRow, StepSource};

use crate::capture::Capture;
use crate::job::MS;

const GENERATION: &str = "site-packages/transformers/generation/utils.py";

/// Runs operators under a Python stack, and notes when each true step ran.
pub struct Job {
    pub c: Capture,
    step_on: Option<&'static str>,
    /// Each frame's function, file, line and layer. Without any, operators have no stack.
    frames: Vec<(&'static str, &'static str, u32, Option<u64>)>,
    pub truth: Vec<(Tid, Range<i64>)>,
}

impl Job {
    pub fn bare() -> Self {
        Self {
            c: Capture::new(),
            step_on: None,
            frames: Vec::new(),
            truth: Vec::new(),
        }
    }

    pub fn python(step_on: Option<&'static str>) -> Self {
        let mut job = Self::bare();
        step_on.inspect(|it| job.c.join.step_on(it));
        job.frames.push(("<module>", "job.py", 1, None));
        Self { step_on, ..job }
    }

    pub fn at(&mut self, line: u32) -> &mut Self {
        self.frames
            .last_mut()
            .into_iter()
            .for_each(|it| it.2 = line);
        self
    }

    pub fn enter(
        &mut self,
        frame: (&'static str, &'static str, Option<u64>),
        body: impl FnOnce(&mut Self),
    ) {
        let has_stacks = !self.frames.is_empty();
        self.frames
            .extend(has_stacks.then_some((frame.0, frame.1, 1, frame.2)));
        body(self);
        self.frames.pop();
    }

    pub fn call(&mut self, function: &'static str, body: impl FnOnce(&mut Self)) {
        self.enter((function, "job.py", None), body);
    }

    pub fn layer(&mut self, address: u64, body: impl FnOnce(&mut Self)) {
        let frame = ("Module._call_impl", "module.py", Some(address));
        self.enter(frame, |job| job.call("Net.forward", body));
    }

    /// One on each line, from the present one.
    pub fn ops(&mut self, names: &str) {
        for name in names.split(' ') {
            let mut stack = CallStackBuilder::new(self.step_on);
            for &(function, file, line, module) in &self.frames {
                stack.frame(&PythonCall {
                    function,
                    is_qualified: true,
                    file,
                    line: line as i32,
                    instruction: line,
                    module: module.map(|it| (it, "Net")),
                });
            }
            let stack = (!self.frames.is_empty()).then(|| Arc::new(stack.finish()));
            self.c.op(&format!("aten::{name}"), |c| {
                stack.inspect(|it| c.join.stack(c.tid, it));
            });
            self.frames.last_mut().into_iter().for_each(|it| it.2 += 1);
        }
        self.c.join.advance(self.c.now_ns, &mut self.c.rows);
    }

    pub fn block(&mut self, number: u64) {
        self.layer(100 + number, |job| {
            job.ops("layer_norm addmm softmax bmm add gelu")
        });
    }

    pub fn model(&mut self, layers: u64) {
        self.layer(1, |job| {
            job.ops("embedding");
            (0..layers).for_each(|it| job.at(5).block(it));
            job.at(9).ops("mm");
        });
    }

    pub fn step(&mut self, body: impl FnOnce(&mut Self)) {
        let start_ns = self.c.now_ns + 50_000;
        body(self);
        self.truth.push((self.c.tid, start_ns..self.c.now_ns));
    }

    pub fn generate(&mut self, tokens: usize) {
        self.enter(("GenerationMixin.generate", GENERATION, None), |job| {
            let mut start_ns = job.c.now_ns + 50_000;
            job.ops("ones cumsum");
            job.enter(("GenerationMixin._sample", GENERATION, None), |job| {
                for token in 0..tokens {
                    job.at(if token == 0 { 3 } else { 10 }).model(2);
                    job.at(20).ops("argmax cat");
                    job.truth.push((job.c.tid, start_ns..job.c.now_ns));
                    start_ns = job.c.now_ns + 50_000;
                }
            });
        });
    }

    /// The steps in order of start. Each holds exactly the operators that its thread ran in it.
    pub fn finish(&mut self) -> Vec<StepRow> {
        self.c.wait(10 * MS);
        assert_eq!(self.c.finish(), []);
        let mut steps = self.c.rows.steps.clone();
        steps.sort_by_key(|it| it.step);
        assert!(steps.is_sorted_by_key(|it| it.start_ns));
        for op in &self.c.rows.ops {
            let holds = |it: &&StepRow| {
                (0..it.dur_ns).contains(&(op.start_ns - it.start_ns))
                    && it.tid.is_none_or(|it| it == op.tid)
            };
            let whole = op
                .step
                .filter(|&step| steps.iter().any(|it| it.step == step));
            assert_eq!(whole, steps.iter().find(holds).map(|it| it.step));
        }
        steps
    }

    #[track_caller]
    pub fn assert_true_steps(&mut self, source: StepSource) -> Vec<Option<StepPhase>> {
        let steps = self.finish();
        let found = steps
            .iter()
            .map(|it| (it.tid.unwrap(), it.start_ns..it.start_ns + it.dur_ns));
        self.truth.sort_by_key(|it| it.1.start);
        assert_eq!(Vec::from_iter(found), self.truth);
        assert!(steps.iter().all(|it| it.source == source));
        steps.iter().map(|it| it.phase).collect()
    }
}
