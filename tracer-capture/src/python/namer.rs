//! Names the frames of a Python stack, from the job's memory.

use std::rc::Rc;

use anyhow::Result;
use rustc_hash::FxHashMap;
use tracer_common::stacks::{MODULE_CALL, PythonFrame};
use tracer_join::frames::{Frame, SiteBuilder};
use tracer_join::{CallStack, CallStackBuilder, PythonCall};
use tracer_process::job::Job;
use tracer_process::python::{Code, Interpreter, Layout, Objects};
use tracer_store::sites::{Activity, CUT, Site};

use super::layers::Layers;

pub const UNKNOWN: &str = "[unknown]";
const MAX_CACHED: usize = 1 << 16;

/// An instruction of some code.
struct Place {
    frame: Frame,
    line: i32,
    calls_module: bool,
    /// Modules that are called within it are being computed again, apart from their model.
    recomputes: bool,
}

pub struct StackNamer {
    pub objects: Objects,
    /// By address and fingerprint.
    codes: FxHashMap<(u64, u32), Code>,
    /// By those and the instruction.
    places: FxHashMap<(u64, u32, u32), Rc<Place>>,
    layers: Layers,
    /// Whether the latest site is in a layer whose model has not been seen yet.
    pub lacks_model: bool,
}

impl StackNamer {
    /// `None` for a process that is not Python.
    pub fn of(job: &Job) -> Result<Option<Self>> {
        let Some(python) = Interpreter::find(job)? else {
            return Ok(None);
        };
        let (layout, memory) = (Layout::of(&python)?, python.memory);
        Ok(Some(Self::new(Objects { memory, layout })))
    }

    /// `pid` is that of the job's namespace.
    pub fn of_descendant(job: &Job, pid: u32) -> Option<Self> {
        let mut all = job.descendants().into_iter();
        let process = all.find(|it| it.namespace().is_ok_and(|it| it.pid == pid))?;
        Self::of(&process).ok()?
    }

    pub fn new(objects: Objects) -> Self {
        Self {
            objects,
            codes: FxHashMap::default(),
            places: FxHashMap::default(),
            layers: Layers::default(),
            lacks_model: false,
        }
    }

    /// Whether some layers have had to be given other names since the last call.
    pub fn take_renamed(&mut self) -> bool {
        std::mem::take(&mut self.layers.has_renamed)
    }

    /// Whether a model has been seen for the first time since the last call.
    pub fn take_new_model(&mut self) -> bool {
        std::mem::take(&mut self.layers.has_new_model)
    }

    /// `frames` come outermost first. A compiler's own are left out unless it is to be `whole`.
    pub fn site(&mut self, frames: &[PythonFrame], is_cut: bool, whole: bool) -> Site {
        if self.places.len() > MAX_CACHED {
            self.codes.clear();
            self.places.clear();
        }
        let (mut site, mut is_outermost) = (SiteBuilder::default(), !is_cut);
        let mut is_recomputed = false;
        self.lacks_model = false;
        if is_cut {
            site.frame(&Frame::without_place(CUT));
        }
        for frame in frames.iter().filter(|it| it.code != 0) {
            let Some(place) = self.place(frame) else {
                site.frame(&Frame::without_place(UNKNOWN));
                continue;
            };
            // From 3.13, a call of a class leaves a frame that only checks what `__init__` returns.
            if place.frame.text.contains("(__init__:") {
                continue;
            }
            is_recomputed |= place.recomputes && is_outermost;
            if place.calls_module && !site.is_final() {
                let is_model = is_outermost && !is_recomputed;
                let layer = self.layers.find(&self.objects, frame, is_model);
                self.lacks_model |= is_outermost && is_recomputed && layer.is_none();
                layer.into_iter().for_each(|it| site.layer(it));
                is_outermost = false;
            }
            if place.frame.activity == Some(Activity::Compilation)
                && let Some(code) = self.objects.code_in(frame.first)
            {
                site.compiles(&Frame::new(&code.name, &code.file, code.first_line));
            }
            site.frame(&place.frame);
            if site.is_final() && !whole {
                break;
            }
        }
        site.finish()
    }

    /// What the frames tell of steps. `step_on` is the name that the user gave.
    pub fn call_stack(&mut self, frames: &[PythonFrame], step_on: Option<&str>) -> CallStack {
        let mut stack = CallStackBuilder::new(step_on);
        for frame in frames.iter().filter(|it| it.code != 0) {
            let Some(place) = self.place(frame) else {
                continue;
            };
            let is_named = place.calls_module && step_on.is_some();
            let class = is_named.then(|| self.objects.type_name(frame.first_type));
            let class = class.flatten().unwrap_or_default();
            let code = &self.codes[&(frame.code, frame.fingerprint)];
            stack.frame(&PythonCall {
                function: &code.name,
                is_qualified: self.objects.layout.minor >= 11,
                file: &code.file,
                line: place.line,
                instruction: frame.instruction,
                module: place.calls_module.then_some((frame.first, &*class)),
            });
        }
        stack.finish()
    }

    /// The names of the functions that stacks have shown.
    pub fn functions(&self) -> impl Iterator<Item = &str> {
        self.codes.values().map(|it| &*it.name)
    }

    fn place(&mut self, frame: &PythonFrame) -> Option<Rc<Place>> {
        let code = (frame.code, frame.fingerprint);
        let key = (frame.code, frame.fingerprint, frame.instruction);
        if let Some(place) = self.places.get(&key) {
            return Some(Rc::clone(place));
        }
        if !self.codes.contains_key(&code) {
            self.codes.insert(code, self.objects.code(frame)?);
        }
        let code = &self.codes[&code];
        let line = self.objects.line(code, frame);
        let place = Rc::new(Place {
            frame: Frame::new(&code.name, &code.file, line),
            line,
            calls_module: code.name.ends_with(MODULE_CALL) && code.file.ends_with("/module.py"),
            recomputes: matches!(
                code.name.rsplit('.').next(),
                Some("backward" | "recompute_fn")
            ),
        });
        self.places.insert(key, Rc::clone(&place));
        Some(place)
    }
}
