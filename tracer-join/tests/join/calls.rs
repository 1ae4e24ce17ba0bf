//! From hits and records to calls, and from calls to kernels.

use tracer_store::Source;
use tracer_store::event::CallClass::{Copy, GraphLaunch, Launch, Other, Sync};
use tracer_store::event::*;
use tracer_store::losses::Loss;
use tracer_store::rows::Origin;

use crate::capture::{Capture, SECOND, execution};
use crate::job::START_NS;

/// Each call's name and op, and whether it has CUPTI's part.
fn calls(capture: &Capture) -> Vec<(&str, &str, bool)> {
    let rows = capture.rows.calls.iter();
    rows.map(|call| {
        assert_eq!(call.dur_ns.is_some(), call.correlation_id.is_some());
        (
            capture.names.get(call.name),
            capture.op_name(call.op),
            call.dur_ns.is_some(),
        )
    })
    .collect()
}

#[test]
fn either_source_alone_makes_a_row() {
    let mut c = Capture::new();
    c.op("unreported", |c| c.call(Launch));
    let unprobed = c.op("unprobed", |c| c.unprobed_call(Launch));
    c.op("sync", |c| c.call(Sync));
    c.op("both", |c| c.launch("k"));
    c.wait(10 * SECOND);
    c.join.api(unprobed);
    c.kernel("k", execution(&unprobed));

    assert_eq!(c.finish(), [(Loss::LaunchUnreported, 1)]);
    assert_eq!(
        calls(&c),
        [
            ("probed", "unreported", false),
            ("recorded", "unprobed", true),
            ("probed", "sync", false),
            ("recorded", "both", true),
        ]
    );
    assert_eq!(c.kernel_ops(), ["unprobed", "both"]);
}

#[test]
fn nested_records_are_one_call_whichever_comes_first() {
    let orders = [(true, 0), (true, SECOND / 4), (false, 5 * SECOND)];
    let cases = orders.map(|order| [(order, Launch), (order, Other)]);
    for ((driver_first, apart_ns), class) in cases.concat() {
        let mut c = Capture::new();
        let runtime = c.op("mm", |c| match class {
            Other => c.unprobed_call(class),
            _ => c.call(class),
        });
        let driver = ApiCall {
            start_ns: runtime.start_ns + 1,
            end_ns: runtime.end_ns - 1,
            is_driver: true,
            name: c.names.intern("driver"),
            ..runtime
        };
        c.join.api(if driver_first { driver } else { runtime });
        c.wait(apart_ns);
        c.join.api(if driver_first { runtime } else { driver });

        assert_eq!(c.finish(), []);
        assert_eq!(calls(&c), [("recorded", "mm", true)]);
    }
}

#[test]
fn a_stream_wait_that_comes_after_a_hit_was_given_up_is_no_loss() {
    let mut c = Capture::new();
    c.join.only_marked_steps();
    let wait = c.op("wait", |c| c.unprobed_call(Other));
    c.join.coverage.source_ended(Source::Cupti, c.now_ns);
    c.op("sync", |c| c.call(Sync));
    c.tick();
    c.op("later", |_| ());
    c.wait(2 * SECOND);
    c.join.api(wait);

    assert_eq!(c.finish(), []);
    assert_eq!(
        calls(&c),
        [("probed", "sync", false), ("recorded", "wait", true)]
    );
}

#[test]
fn records_and_kernels_may_come_before_the_hit_is_drained() {
    let mut c = Capture::new();
    c.now_ns += SECOND;
    let call = c.unprobed_call(Launch);
    c.kernel("k", execution(&call));
    c.join.api(call);
    c.join.advance(START_NS + SECOND / 4, &mut c.rows);
    c.join.advance(START_NS + SECOND, &mut c.rows);
    c.now_ns = call.start_ns - 150_000;
    c.op("mm", |c| c.call(Launch));

    assert_eq!(c.finish(), []);
    assert_eq!(calls(&c), [("recorded", "mm", true)]);
    assert_eq!(c.kernel_ops(), ["mm"]);
}

#[test]
fn a_graph_launch_keeps_kernels_that_run_much_later() {
    let mut c = Capture::new();
    let call = c.span(SpanKind::Annotation, "replay", |c| c.call(GraphLaunch));
    c.join.api(call);
    for _ in 0..3 {
        c.kernel("ncclKernel", execution(&call));
        c.wait(40 * SECOND);
    }

    assert_eq!(c.rows.kernels.len(), 3);
    assert_eq!(c.finish(), []);
    for kernel in &c.rows.kernels {
        assert_eq!(kernel.attribution.call, Some(c.rows.calls[0].serial));
        assert_eq!(kernel.attribution.origin, Origin::Graph);
    }
}

#[test]
fn the_first_origin_that_applies_counts() {
    let mut c = Capture::new();
    let call = c.call(GraphLaunch);
    c.join.api(call);
    c.kernel(
        "ncclKernel",
        Execution {
            graph_id: 2,
            ..execution(&call)
        },
    );
    c.launch("ncclKernel");
    c.op("c10d::allreduce_", |c| {
        c.op("aten::div", |c| c.launch("triton_div"))
    });
    c.op("my::op", |c| c.launch("triton_add"));
    c.op("my::op", |c| {
        c.span(SpanKind::Annotation, "range", |c| c.launch("k"))
    });
    c.span(SpanKind::Annotation, "range", |c| c.launch("k"));

    assert_eq!(c.finish(), []);
    let origins: Vec<_> = c
        .rows
        .kernels
        .iter()
        .map(|row| row.attribution.origin)
        .collect();
    use Origin::*;
    assert_eq!(origins, [Graph, Collective, Collective, Compiled, Op, None]);
    assert_eq!(
        c.kernel_ops(),
        ["-", "-", "aten::div", "my::op", "range", "range"]
    );
}

#[test]
fn copies_are_joined_as_kernels_are() {
    let mut c = Capture::new();
    let calls = c.op("aten::copy_", |c| {
        [c.call(Copy), c.call(Copy), c.call(Copy)]
    });
    for call in &calls {
        c.join.copy(Transfer {
            execution: execution(call),
            kind: TransferKind::HostToDevice,
            bytes: 8,
            pageable: Some(true),
        });
    }
    c.join.api(calls[0]);
    c.join.api(calls[2]);

    assert_eq!(c.finish(), [(Loss::CopyWithoutCall, 1)]);
    let ops: Vec<_> = c
        .rows
        .copies
        .iter()
        .map(|row| c.op_name(row.attribution.op))
        .collect();
    assert_eq!(ops, ["aten::copy_", "-", "aten::copy_"]);
}

#[test]
fn unusable_times_are_counted_and_kept_out() {
    let mut c = Capture::new();
    let call = c.call(Launch);
    c.join.api(call);
    let now = c.now_ns;
    for (start_ns, end_ns) in [
        (0, 0),
        (now, 0),
        (now, now - 1),
        (5, 9),
        (now, i64::MAX),
        (now, now),
    ] {
        c.kernel(
            "k",
            Execution {
                start_ns,
                end_ns,
                ..execution(&call)
            },
        );
    }
    c.join.api(ApiCall {
        start_ns: i64::MIN,
        ..call
    });

    assert_eq!(c.finish(), [(Loss::InvalidDeviceTime, 6)]);
    assert_eq!((c.rows.calls.len(), c.rows.kernels.len()), (1, 1));
}

#[test]
fn work_launched_outside_the_window_is_neither_stored_nor_lost() {
    let mut c = Capture::with(&Source::ALL);
    let before_cupti = c.unprobed_call(Launch);
    let before = c.call(Launch);
    let begin_ns = c.tick();
    c.join.coverage.begin(begin_ns);
    let inside = c.op("inside", |c| c.call(Launch));
    let captured_into_a_graph = c.call(Launch);
    let end_ns = c.tick();
    c.join.coverage.end(end_ns);
    let after = c.call(Launch);
    let after_cupti = c.call(Launch);
    // A collector may say that no host event will ever come again.
    c.join.advance(i64::MAX, &mut c.rows);

    for call in [before, inside, captured_into_a_graph, after] {
        c.join.api(call);
    }
    for (call, start_ns) in [
        (before_cupti, begin_ns + 1),
        (before, begin_ns + 2),
        (inside, end_ns + SECOND),
    ] {
        c.kernel(
            "k",
            Execution {
                start_ns,
                end_ns: start_ns + 1,
                ..execution(&call)
            },
        );
    }
    c.kernel("k", execution(&after_cupti));
    for call in [after, after_cupti] {
        c.kernel(
            "unfinished",
            Execution {
                start_ns: 0,
                end_ns: 0,
                ..execution(&call)
            },
        );
    }

    assert_eq!(c.finish(), []);
    assert_eq!(c.kernel_ops(), ["inside"]);
    assert_eq!(c.rows.calls.len(), 2);
}

#[test]
fn launches_are_owed_a_record_only_while_cupti_is_live() {
    let mut c = Capture::with(&[Source::Ops, Source::CudaCalls]);
    c.join.only_marked_steps();
    c.join.coverage.begin(START_NS);
    c.op("before", |c| c.call(Launch));
    c.wait(SECOND);
    assert_eq!(c.rows.calls.len(), 1, "nothing is waited for");
    c.join.coverage.source_live(Source::Cupti, c.now_ns);
    c.op("during", |c| c.call(Launch));
    c.op("under way", |c| {
        c.call(Launch);
        c.join.coverage.source_ended(Source::Cupti, c.now_ns);
    });
    c.op("after", |c| c.call(Launch));

    assert_eq!(c.finish(), [(Loss::LaunchUnreported, 1)]);
    assert_eq!(c.rows.calls.len(), 4);
}

#[test]
fn a_record_that_comes_too_late_makes_no_second_row() {
    let mut c = Capture::new();
    let call = c.op("late", |c| c.call(Launch));
    c.wait(40 * SECOND);
    c.join.api(call);
    c.kernel("k", execution(&call));
    c.op("prompt", |c| c.launch("k"));

    let expected = [
        Loss::LaunchUnreported,
        Loss::RecordLate,
        Loss::KernelWithoutCall,
    ];
    assert_eq!(c.finish(), expected.map(|loss| (loss, 1)));
    assert_eq!(
        calls(&c),
        [("probed", "late", false), ("recorded", "prompt", true)]
    );
    assert_eq!(c.kernel_ops(), ["-", "prompt"]);
}
