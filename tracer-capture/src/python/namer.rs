//! Names the frames of a Python stack, from the job's memory.

use std::rc::Rc;

use anyhow::Result;
use rustc_hash::FxHashMap;
use tracer_common::stacks::{MODULE_CALL, PythonFrame};
use tracer_join::frames::{Frame, SiteBuilder};
use tracer_process::job::Job;
use tracer_process::python::{Code, Interpreter, Layout, Objects};
use tracer_store::sites::{Activity, Site};

use super::layers::Layers;

/// Stands for the frames beyond those that could be followed.
pub const CUT: &str = "[more frames]";
pub const UNKNOWN: &str = "[unknown]";
const MAX_CACHED: usize = 1 << 16;

/// An instruction of some code.
struct Place {
    frame: Frame,
    calls_module: bool,
}

pub struct StackNamer {
    pub objects: Objects,
    /// By address and fingerprint.
    codes: FxHashMap<(u64, u32), Code>,
    /// By those and the instruction.
    places: FxHashMap<(u64, u32, u32), Rc<Place>>,
    layers: Layers,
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
        }
    }

    /// Whether some layers have had to be given other names since the last call.
    pub fn take_renamed(&mut self) -> bool {
        std::mem::take(&mut self.layers.has_renamed)
    }

    /// `frames` come outermost first. A compiler's own are left out unless it is to be `whole`.
    pub fn site(&mut self, frames: &[PythonFrame], is_cut: bool, whole: bool) -> Site {
        if self.places.len() > MAX_CACHED {
            self.codes.clear();
            self.places.clear();
        }
        let (mut site, mut is_outermost) = (SiteBuilder::default(), !is_cut);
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
            if place.calls_module && !site.is_final() {
                let layer = self.layers.find(&self.objects, frame, is_outermost);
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
        let place = Rc::new(Place {
            frame: Frame::new(&code.name, &code.file, self.objects.line(code, frame)),
            calls_module: code.name.ends_with(MODULE_CALL) && code.file.ends_with("/module.py"),
        });
        self.places.insert(key, Rc::clone(&place));
        Some(place)
    }
}
