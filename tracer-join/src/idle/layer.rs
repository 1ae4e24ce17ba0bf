//! Intervals that are looked up at nearly rising times.

use std::cell::Cell;

use crate::intervals::{Span, Union};

#[derive(Default)]
pub struct Layer {
    spans: Vec<Span>,
    /// The last answer of [`Self::index`].
    hint: Cell<usize>,
}

impl From<Union> for Layer {
    fn from(union: Union) -> Self {
        Self::of_sorted(union.finish())
    }
}

impl Layer {
    /// They may touch, but not overlap.
    pub fn of_sorted(spans: Vec<Span>) -> Self {
        let hint = Cell::new(0);
        Self { spans, hint }
    }

    pub fn spans(&self) -> &[Span] {
        &self.spans
    }

    /// Whether it holds `time`. `until` is lowered to when that may change.
    #[inline]
    pub fn holds(&self, time: i64, until: &mut i64) -> bool {
        let Some(next) = self.spans.get(self.index(time)) else {
            return false;
        };
        let holds = next.start <= time;
        *until = (*until).min(if holds { next.end } else { next.start });
        holds
    }

    /// The space between two of its intervals, for a time that it does not hold.
    pub fn space_around(&self, time: i64) -> Option<Span> {
        let index = self.index(time);
        Some(self.spans[..index].last()?.end..self.spans.get(index)?.start)
    }

    /// How many of its intervals have ended by `time`.
    #[inline]
    pub fn index(&self, time: i64) -> usize {
        let fits = |&index: &usize| {
            self.spans.get(index).is_none_or(|it| it.end > time)
                && (index == 0 || self.spans.get(index - 1).is_some_and(|it| it.end <= time))
        };
        let near = (self.hint.get()..self.hint.get() + 3).find(fits);
        let index = near.unwrap_or_else(|| self.spans.partition_point(|it| it.end <= time));
        self.hint.set(index);
        index
    }
}
