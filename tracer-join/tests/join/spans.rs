//! Parents, endings and the window's edges.

use tracer_store::Source;
use tracer_store::event::*;
use tracer_store::losses::Loss;
use tracer_store::rows::Status;

use crate::capture::{Capture, SECOND};

/// Each op's name, parent and status.
fn ops(capture: &Capture) -> Vec<(&str, &str, Status)> {
    let rows = capture.rows.ops.iter();
    rows.map(|op| {
        assert_eq!(
            op.dur_ns.is_some(),
            matches!(op.status, Status::Ok | Status::Unwound)
        );
        (
            capture.names.get(op.name),
            capture.op_name(op.parent),
            op.status,
        )
    })
    .collect()
}

#[test]
fn the_parent_is_the_innermost_span_open_on_the_thread() {
    let mut c = Capture::new();
    let first = c.open(SpanKind::Annotation, "first");
    let second = c.open(SpanKind::Annotation, "second");
    c.end(first, Ending::Returned);
    c.op("linear", |c| {
        c.op("mm", |_| ());
        c.tid = Tid(2);
        c.op("elsewhere", |_| ());
        c.tid = Tid(1);
    });
    c.end(second, Ending::Returned);
    c.op("after", |_| ());

    assert_eq!(c.finish(), []);
    let parents: Vec<_> = ops(&c).iter().map(|&(_, parent, _)| parent).collect();
    assert_eq!(parents, ["-", "first", "second", "linear", "-", "-"]);
}

#[test]
fn only_an_end_that_was_missed_is_a_loss() {
    let mut c = Capture::new();
    for (name, ending) in [("threw", Ending::Unwound), ("missed", Ending::Lost)] {
        let token = c.open(SpanKind::Op, name);
        c.end(token, ending);
    }
    c.open(SpanKind::Op, "running");

    assert_eq!(c.finish(), [(Loss::SpanEnd, 1)]);
    let statuses: Vec<_> = ops(&c).iter().map(|&(.., status)| status).collect();
    assert_eq!(statuses, [Status::Unwound, Status::Lost, Status::Open]);
}

#[test]
fn spans_across_the_windows_edges_are_no_loss() {
    let mut c = Capture::with(&Source::ALL);
    let early = c.open(SpanKind::Op, "early");
    let begin_ns = c.tick();
    c.join.coverage.begin(begin_ns);
    c.op("inside", |_| ());
    c.end(early, Ending::Returned);
    let last = c.open(SpanKind::Op, "last");
    let end_ns = c.tick();
    c.op("drained before the end was known", |_| ());
    c.join.coverage.end(end_ns);
    c.op("late", |_| ());
    c.end(last, Ending::Lost);

    assert_eq!(c.finish(), []);
    assert_eq!(
        ops(&c),
        [("inside", "-", Status::Ok), ("last", "-", Status::Open)]
    );
}

#[test]
fn a_long_span_keeps_its_duration_and_does_not_hold_up_its_children() {
    let mut c = Capture::new();
    c.span(SpanKind::Annotation, "epoch", |c| {
        c.op("mm", |_| ());
        c.wait(100 * SECOND);
        assert_eq!(c.rows.ops.len(), 1);
    });

    assert_eq!(c.finish(), []);
    assert_eq!(
        ops(&c),
        [("epoch", "-", Status::Ok), ("mm", "epoch", Status::Ok)]
    );
    assert_eq!(c.rows.ops[0].dur_ns, Some(100 * SECOND + 150_000));
}
