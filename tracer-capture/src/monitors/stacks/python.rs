//! Names the Python frames of a sample, and finds the user's line and the modules among them.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use tracer_common::stacks::PythonFrame;
use tracer_process::python::{Code, Objects};

use super::{CUT, UNKNOWN};

const MAX_CACHED: usize = 1 << 16;

#[derive(Default)]
pub struct PythonStack {
    /// Outermost first, as `function (file:line)`.
    pub frames: Vec<Rc<str>>,
    pub source_line: Option<Rc<str>>,
    pub modules: Vec<Rc<str>>,
}

/// An instruction of some code.
struct Place {
    frame: Rc<str>,
    line: Rc<str>,
    owner: Owner,
    calls_module: bool,
}

/// Whose code it is. A sample's source line is the innermost of the highest that it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Owner {
    Python,
    Torch,
    Package,
    User,
}

pub struct PythonNames {
    objects: Objects,
    /// By address and fingerprint.
    codes: FxHashMap<(u64, u32), Code>,
    /// By those and the instruction.
    places: FxHashMap<(u64, u32, u32), Rc<Place>>,
    types: FxHashMap<u64, Rc<str>>,
}

impl PythonNames {
    pub fn new(objects: Objects) -> Self {
        Self {
            objects,
            codes: FxHashMap::default(),
            places: FxHashMap::default(),
            types: FxHashMap::default(),
        }
    }

    /// `frames` come outermost first.
    pub fn name(&mut self, frames: impl Iterator<Item = PythonFrame>, is_cut: bool) -> PythonStack {
        if self.places.len() + self.types.len() > MAX_CACHED {
            self.codes.clear();
            self.places.clear();
            self.types.clear();
        }
        let (mut stack, mut best) = (PythonStack::default(), Owner::Python);
        stack.frames.extend(is_cut.then(|| CUT.into()));
        for frame in frames.filter(|it| it.code != 0) {
            let Some(place) = self.place(&frame) else {
                stack.frames.push(UNKNOWN.into());
                continue;
            };
            // From 3.13, a call of a class leaves a frame that only checks what `__init__` returns.
            if place.line.starts_with("__init__:") {
                continue;
            }
            stack.frames.push(Rc::clone(&place.frame));
            if place.owner >= best {
                (best, stack.source_line) = (place.owner, Some(Rc::clone(&place.line)));
            }
            if place.calls_module {
                stack.modules.extend(self.type_name(frame.first_type));
            }
        }
        stack
    }

    fn place(&mut self, frame: &PythonFrame) -> Option<Rc<Place>> {
        let (code, key) = (
            (frame.code, frame.fingerprint),
            (frame.code, frame.fingerprint, frame.instruction),
        );
        if let Some(place) = self.places.get(&key) {
            return Some(Rc::clone(place));
        }
        if !self.codes.contains_key(&code) {
            self.codes.insert(code, self.objects.code(frame)?);
        }
        let code = &self.codes[&code];
        let line = format!("{}:{}", code.file, self.objects.line(code, frame));
        let place = Rc::new(Place {
            frame: super::as_frame(&format!("{} ({line})", code.name)),
            line: line.into(),
            owner: owner_of(&code.file),
            // In `_call_impl`, `self` is a cell.
            calls_module: code.name.ends_with("_wrapped_call_impl")
                && code.file.ends_with("/module.py"),
        });
        self.places.insert(key, Rc::clone(&place));
        Some(place)
    }

    fn type_name(&mut self, address: u64) -> Option<Rc<str>> {
        if !self.types.contains_key(&address) {
            let name = self.objects.type_name(address)?;
            self.types.insert(address, name.into());
        }
        self.types.get(&address).cloned()
    }
}

fn owner_of(file: &str) -> Owner {
    match file.rsplit_once("-packages/") {
        Some((_, inner)) if inner.starts_with("torch/") => Owner::Torch,
        Some(_) => Owner::Package,
        None if file.starts_with("<frozen") || file.contains("/lib/python3") => Owner::Python,
        None if file.contains("/lib64/python3") => Owner::Python,
        None => Owner::User,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_belongs_to_whoever_installed_it() {
        let owners = [
            "/usr/lib/python3.11/threading.py",
            "/env/lib/python3.11/site-packages/torch/nn/modules/linear.py",
            "/usr/lib/python3/dist-packages/transformers/trainer.py",
            "train.py",
        ];
        let expected = [Owner::Python, Owner::Torch, Owner::Package, Owner::User];
        assert_eq!(owners.map(owner_of), expected);
    }
}
