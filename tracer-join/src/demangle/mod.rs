//! Demangles C++ names, within limits.

mod helper;

use std::fmt;

use cpp_demangle::{BorrowedSymbol, DemangleOptions, ParseOptions};

pub use self::helper::use_helper;

/// PyTorch's kernels nest templates deeper than cpp_demangle's default allows.
const MAX_DEMANGLE_DEPTH: u32 = 256;
/// A short mangled name can expand without limit.
const MAX_DEMANGLED_BYTES: usize = 16 << 10;

/// `None` for a name that is not mangled, expands too far or takes too long.
pub fn demangle(name: &str) -> Option<String> {
    demangle_as(name, false)
}

/// As a frame of a stack: without the function's parameters and its templates' arguments.
pub fn demangle_function(name: &str) -> Option<String> {
    let whole = demangle_as(name, true)?;
    let (mut short, mut depth) = (String::new(), 0_u32);
    for (at, character) in whole.char_indices() {
        let is_operator = || {
            whole[..at]
                .trim_end_matches(['<', '>', '-'])
                .ends_with("operator")
        };
        match character {
            '<' if !is_operator() => depth += 1,
            '>' if depth > 0 && !is_operator() => depth -= 1,
            _ if depth == 0 => short.push(character),
            _ => {}
        }
    }
    Some(short)
}

/// A bare name lacks its parameters and its return type.
fn demangle_as(name: &str, is_bare: bool) -> Option<String> {
    // Without this, a kernel named `f` would become `float`.
    if !name.starts_with("_Z") || name.len() > MAX_DEMANGLED_BYTES {
        return None;
    }
    helper::demangle(name, is_bare)
}

fn demangle_here(name: &str, is_bare: bool) -> Option<String> {
    let print = match is_bare {
        true => DemangleOptions::new().no_params().no_return_type(),
        false => DemangleOptions::new(),
    };
    let parse = ParseOptions::default().recursion_limit(MAX_DEMANGLE_DEPTH);
    let print = print.recursion_limit(MAX_DEMANGLE_DEPTH);
    let symbol = BorrowedSymbol::new_with_options(name.as_bytes(), &parse).ok()?;
    let mut text = Bounded(String::new());
    symbol.structured_demangle(&mut text, &print).ok()?;
    Some(text.0)
}

struct Bounded(String);

impl fmt::Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > MAX_DEMANGLED_BYTES {
            return Err(fmt::Error);
        }
        self.0.write_str(text)
    }
}
