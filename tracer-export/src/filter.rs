//! Which of a rank's rows a selection keeps.

use anyhow::Result;
use tracer_query::parts::{Placement, RowGroup};

use crate::ranges::Ranges;
use crate::slices::{Place, Slice};
use crate::window::Window;

/// Keeps what each of its windows keeps.
pub(crate) struct RowFilter(pub(crate) Vec<Window>);

impl RowFilter {
    pub(crate) fn keeps(&self, row: &Placement) -> bool {
        self.0.iter().all(|window| window.keeps(row))
    }

    /// The times on the host of which it keeps every row, unless it has no window.
    pub(crate) fn covered(&self) -> Option<Ranges> {
        self.0.iter().map(Window::covered).reduce(|a, b| a.and(&b))
    }

    /// Shortens a host slice that reaches far outside. Slices that nested still do.
    pub(crate) fn cut(&self, slice: &mut Slice<'_>) {
        if matches!(slice.place, Place::Stream { .. }) {
            return;
        }
        for Window { bounds, .. } in &self.0 {
            slice.start_ns = slice.start_ns.clamp(bounds.start, bounds.end);
            slice.end_ns = slice.end_ns.map(|ns| ns.clamp(bounds.start, bounds.end));
        }
    }

    pub(crate) fn may_keep(&self, group: &RowGroup) -> Result<bool> {
        for window in &self.0 {
            if !window.may_keep(group)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
