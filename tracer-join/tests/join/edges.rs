//! What is no loss when a source is switched off and on.

use tracer_join::Selection;
use tracer_store::Source;
use tracer_store::event::{CallClass, Ending, SpanKind};
use tracer_store::losses::Loss;
use tracer_store::rows::Status;

use crate::capture::{Capture, SECOND, execution};
use crate::job::START_NS;

#[test]
fn a_span_that_outlasts_the_probes_is_open_and_a_left_out_parent_is_null() {
    let mut c = Capture::new();
    c.join.step_on("request");
    c.join.select(Selection::Steps(Box::new(|step| step == 1)));
    c.open(SpanKind::Annotation, "serve");
    c.op("request", |c| c.launch("early"));
    let request = c.open(SpanKind::Op, "request");
    c.join.coverage.source_ended(Source::Ops, c.now_ns + 1);
    c.end(request, Ending::Lost);
    c.launch("late");
    assert_eq!(c.finish(), []);
    let ops = c.rows.ops.iter().map(|op| (op.status, op.parent, op.step));
    assert!(ops.eq([(Status::Open, None, Some(1))]));
    assert_eq!(c.kernel_ops(), ["-"]);
}

#[test]
fn work_without_a_call_is_lost_only_inside_an_interval_of_cupti() {
    let mut c = Capture::new();
    let orphan = |c: &mut Capture| {
        let call = c.unprobed_call(CallClass::Launch);
        c.kernel("orphan", execution(&call));
    };
    c.launch("k");
    c.join.coverage.source_ended(Source::Cupti, c.now_ns);
    orphan(&mut c);
    c.wait(SECOND);
    c.join.coverage.source_live(Source::Cupti, c.now_ns);
    orphan(&mut c);
    c.launch("k");
    orphan(&mut c);
    c.launch("k");
    assert_eq!(c.finish(), [(Loss::KernelWithoutCall, 1)]);
}

#[test]
fn cuptis_interval_follows_a_device_that_lags() {
    let mut c = Capture::new();
    c.join.step_on("request");
    c.join.select(Selection::Steps(Box::new(|step| step == 1)));
    for second in 1..=3 {
        let call = c.op("request", |c| c.call(CallClass::Launch));
        let mut work = execution(&call);
        work.start_ns = START_NS + second * SECOND;
        work.end_ns = work.start_ns + SECOND;
        c.join.api(call);
        c.kernel("slow", work);
    }
    c.wait(5 * SECOND);
    assert_eq!(c.finish(), []);
    let cupti = &c.join.coverage.rows()[2];
    let times = [cupti.start_ns, cupti.end_ns];
    assert_eq!(times, [2, 3].map(|second| Some(START_NS + second * SECOND)));
}
