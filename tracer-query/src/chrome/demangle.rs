//! Demangles the names of a trace whose writer did not. A capture demangles as it stores.

use std::borrow::Cow;
use std::fmt;

use cpp_demangle::{DemangleOptions, Symbol};

/// A short mangled name can expand without limit.
const MAX_BYTES: usize = 16 << 10;

pub(super) fn demangled(name: &str) -> Cow<'_, str> {
    let mut text = Capped(String::new());
    // The demangler also accepts bare types, and would turn an annotation `f` into `float`.
    let is_done = name.starts_with("_Z")
        && Symbol::new(name).is_ok_and(|symbol| {
            let options = DemangleOptions::new();
            symbol.structured_demangle(&mut text, &options).is_ok()
        });
    if is_done { text.0.into() } else { name.into() }
}

struct Capped(String);

impl fmt::Write for Capped {
    fn write_str(&mut self, more: &str) -> fmt::Result {
        self.0.push_str(more);
        (self.0.len() <= MAX_BYTES).then_some(()).ok_or(fmt::Error)
    }
}
