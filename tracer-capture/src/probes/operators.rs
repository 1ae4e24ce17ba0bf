//! Which operators are worth two traps.

use std::sync::LazyLock;

use rustc_hash::FxHashSet;
use tracer_common::operators::{listed, skipped};

type List = LazyLock<FxHashSet<&'static str>>;

static SKIPPED: List = LazyLock::new(|| skipped().collect());
static COMMON: List = LazyLock::new(|| listed(include_str!("common_ops.txt")).collect());

/// Whether the operator may do work of its own. An unknown one may, but a range with no
/// namespace, such as an `autograd.Function`'s, is no operator.
pub fn is_working(name: &str) -> bool {
    name.contains("::") && !SKIPPED.contains(name)
}

/// Whether the operator is probed where each site needs a link of its own.
pub fn is_common(name: &str) -> bool {
    COMMON.contains(name)
}
