//! Unions of half-open intervals of time.

use std::ops::Range;

pub type Span = Range<i64>;

/// Takes intervals in any order. Where neighbours in that order overlap, it holds only their union.
#[derive(Default)]
pub struct Union(Vec<Span>);

impl Union {
    #[inline]
    pub fn add(&mut self, mut span: Span) {
        if span.end <= span.start {
            return;
        }
        while let Some(last) = self.0.last()
            && last.start <= span.end
            && span.start <= last.end
        {
            span = span.start.min(last.start)..span.end.max(last.end);
            self.0.pop();
        }
        self.0.push(span);
    }

    /// Intervals that neither overlap nor touch, in order.
    pub fn finish(mut self) -> Vec<Span> {
        self.0.sort_unstable_by_key(|span| span.start);
        self.0.dedup_by(|next, kept| {
            let joins = next.start <= kept.end;
            if joins {
                kept.end = kept.end.max(next.end);
            }
            joins
        });
        self.0
    }
}

/// The parts of `span` that lie in `watched`, a finished [`Union`].
pub fn within(span: &Span, watched: &[Span]) -> impl Iterator<Item = Span> {
    let later = &watched[watched.partition_point(|it| it.end <= span.start)..];
    let parts = later.iter();
    let parts = parts.map(|it| it.start.max(span.start)..it.end.min(span.end));
    parts.take_while(|part| part.start < part.end)
}

pub fn length_within(span: &Span, watched: &[Span]) -> i64 {
    within(span, watched).map(|it| it.end - it.start).sum()
}
