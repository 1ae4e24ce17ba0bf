//! Which steps were under way at a time. The requests of several threads may overlap.

use super::intervals::Span;
use super::rank::Step;

/// Each lane is in order of start. Steps that run from start to start are all in the first.
pub(super) struct StepLookup<'a>(Vec<Vec<&'a Step>>);

impl<'a> StepLookup<'a> {
    pub(super) fn of(steps: &'a [Step]) -> Self {
        let mut ordered = Vec::from_iter(steps);
        ordered.sort_by_key(|it| it.span.start);
        let mut lanes = Vec::<Vec<&Step>>::new();
        for step in ordered {
            let is_over = |last: &&Step| last.span.end <= step.span.start;
            let fits =
                |lane: &&mut Vec<&Step>| step.tid.is_none() || lane.last().is_none_or(is_over);
            match lanes.iter_mut().find(fits) {
                Some(lane) => lane.push(step),
                None => lanes.push(vec![step]),
            }
        }
        Self(lanes)
    }

    /// Cuts `times` into parts that each have one step, or none.
    pub(super) fn cut(&self, times: Span, out: &mut dyn FnMut(Option<&'a Step>, Span)) {
        cut(&self.0, times, out);
    }

    /// Gives every step that overlaps `times` its part.
    pub(super) fn share(&self, times: &Span, mut out: impl FnMut(&'a Step, Span)) {
        for lane in self.0.chunks(1) {
            cut(lane, times.clone(), &mut |step, part| {
                if let Some(step) = step {
                    out(step, part);
                }
            });
        }
    }

    /// As [`Self::share`], for what one thread did, which is no part of another thread's request.
    pub(super) fn share_of(&self, tid: i64, times: &Span, mut out: impl FnMut(&'a Step, Span)) {
        self.share(times, |step, part| {
            if step.tid.is_none_or(|it| it == tid) {
                out(step, part);
            }
        });
    }
}

fn cut<'a>(lanes: &[Vec<&'a Step>], mut times: Span, out: &mut dyn FnMut(Option<&'a Step>, Span)) {
    while times.start < times.end {
        let (mut found, mut end_ns) = (None, times.end);
        for steps in lanes {
            let begun = steps.partition_point(|it| it.span.start <= times.start);
            end_ns = end_ns.min(steps.get(begun).map_or(end_ns, |it| it.span.start));
            found = steps[..begun].last().filter(|it| it.span.end > times.start);
            if let Some(step) = found {
                end_ns = end_ns.min(step.span.end);
                break;
            }
        }
        out(found.copied(), times.start..end_ns);
        times.start = end_ns;
    }
}
