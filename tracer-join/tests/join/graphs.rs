//! The work of graph launches, with its ops, and when a restarted CUPTI gives wrong correlation ids.

use tracer_store::Source;
use tracer_store::event::CallClass::{GraphLaunch, Launch};
use tracer_store::event::{ApiCall, CallClass, Captured, Execution, GraphNode, SpanKind, Tid};
use tracer_store::losses::Loss;
use tracer_store::rows::Origin;

use crate::capture::{Capture, SECOND, execution};

fn run_graph(c: &mut Capture, call: &ApiCall, correlation_id: u32) {
    let work = Execution {
        correlation_id,
        graph_id: 2,
        ..execution(call)
    };
    c.kernel("node", work);
}

fn reported(c: &mut Capture, class: CallClass) -> ApiCall {
    let call = c.unprobed_call(class);
    c.join.api(call);
    call
}

fn restart(c: &mut Capture) {
    let now_ns = c.tick();
    c.join.coverage.source_ended(Source::Cupti, now_ns);
    c.wait(SECOND);
    c.join.coverage.source_live(Source::Cupti, c.now_ns);
}

/// Of the graphs' kernels, how many have a call and how many have none.
fn linked_and_not(c: &Capture) -> (usize, usize) {
    let all = c.rows.kernels.iter().map(|row| row.attribution);
    let (linked, not): (Vec<_>, Vec<_>) =
        (all.filter(|it| it.origin == Origin::Graph)).partition(|it| it.call.is_some());
    (linked.len(), not.len())
}

#[test]
fn work_with_a_wrong_id_is_kept_and_counted_and_takes_no_other_call() {
    for wrong in ["zero", "unused", "an earlier graph's", "a kernel's"] {
        let mut c = Capture::new();
        let earlier = reported(&mut c, GraphLaunch);
        run_graph(&mut c, &earlier, earlier.correlation_id);
        restart(&mut c);
        let plain = reported(&mut c, Launch);
        for _ in 0..3 {
            let call = reported(&mut c, GraphLaunch);
            let id = match wrong {
                "zero" => 0,
                "unused" => 1 << 20,
                "an earlier graph's" => earlier.correlation_id,
                _ => plain.correlation_id,
            };
            run_graph(&mut c, &call, id);
            c.wait(SECOND);
        }
        assert_eq!(c.finish(), [(Loss::KernelWithoutCall, 3)], "{wrong}");
        assert_eq!(linked_and_not(&c), (1, 3), "{wrong}");
    }
}

#[test]
fn launches_that_share_an_id_are_all_kept_and_the_first_gets_no_others_work() {
    let mut c = Capture::new();
    c.join.only_marked_steps();
    for _ in 0..3 {
        let call = ApiCall {
            correlation_id: 7,
            ..c.unprobed_call(GraphLaunch)
        };
        c.join.api(call);
        c.wait(SECOND);
        run_graph(&mut c, &call, 7);
        c.wait(SECOND);
    }
    assert_eq!(c.finish(), [(Loss::KernelWithoutCall, 2)]);
    assert_eq!((c.rows.calls.len(), linked_and_not(&c)), (3, (1, 2)));
}

#[test]
fn a_launch_that_was_under_way_when_cupti_started_is_no_loss() {
    let mut c = Capture::new();
    restart(&mut c);
    let unseen = c.unprobed_call(GraphLaunch);
    let next = reported(&mut c, GraphLaunch);
    run_graph(&mut c, &next, unseen.correlation_id);
    run_graph(&mut c, &next, next.correlation_id);
    assert_eq!(c.finish(), []);
    assert_eq!(linked_and_not(&c), (1, 0));
}

fn capture_node(c: &mut Capture, serial: u64) {
    let (tid, time_ns) = (c.tid, c.tick());
    c.join.captured(Captured {
        serial,
        tid,
        time_ns,
    });
}

#[test]
fn a_replayed_kernel_has_the_op_that_was_captured_however_long_ago() {
    let mut c = Capture::new();
    c.op("aten::mm", |c| {
        capture_node(c, 1);
        c.tid = Tid(2);
        capture_node(c, 2);
        c.op("aten::neg", |c| capture_node(c, 3));
        c.tid = Tid(1);
    });
    c.wait(100 * SECOND);
    let call = c.span(SpanKind::Annotation, "decode", |c| reported(c, GraphLaunch));
    // In another order than they were captured. Of the last two, nothing was heard.
    for captured in [3, 1, 2, 4, 0] {
        let work = Execution {
            graph_id: 2,
            node: GraphNode { id: 9, captured },
            start_ns: c.tick(),
            end_ns: c.tick(),
            ..execution(&call)
        };
        c.kernel("node", work);
    }
    assert_eq!(c.finish(), []);
    assert_eq!(c.kernel_ops(), ["decode"; 5]);
    let ops = c.rows.kernels.iter().map(|row| {
        let name = c.names.get(row.op_name.unwrap());
        (c.op_name(row.attribution.graph_op), name)
    });
    let unknown = ("-", "decode");
    assert_eq!(
        Vec::from_iter(ops),
        [
            ("aten::neg", "aten::neg"),
            ("aten::mm", "aten::mm"),
            unknown,
            unknown,
            unknown
        ]
    );
}
