//! Steps that end with their own work, with pauses between them and other threads' beside them.

use std::path::Path;

use serde_json::{Value, json};
use tracer_query::passes::path::Steps;
use tracer_report::{Diff, Report, Summary};
use tracer_store::Table;

use crate::fixture::{EPOCH, Fixture, With, call, kernel, op, source, step};

const US: i64 = 1000;

/// Times are microseconds.
#[derive(Default)]
struct Server {
    steps: Vec<Value>,
    ops: Vec<Value>,
    calls: Vec<Value>,
    kernels: Vec<Value>,
    states: Vec<Value>,
}

impl Server {
    /// One operator takes all of its time on the host.
    fn request(&mut self, tid: i64, phase: Option<&str>, start: i64, dur: i64) {
        let number = self.steps.len() as i64;
        let facts = json!({"tid": tid, "phase": phase, "source": "step_on"});
        self.steps
            .push(step(number, start * US, dur * US).with(facts));
        let op = op(number + 1, &format!("op of {tid}"), start * US, dur * US);
        self.ops.push(op.with(json!({"tid": tid, "step": number})));
        self.state(tid, "running", start, dur);
    }

    /// For the latest request, which launches it as it begins.
    fn kernel(&mut self, launched: i64, start: i64, dur: i64) {
        let (id, request) = (self.kernels.len() as i64 + 1, self.steps.last().unwrap());
        let links = json!({"step": request["step"], "op_id": self.ops.len()});
        let call = call(id, "cudaLaunchKernel", launched * US, 5 * US).with(links.clone());
        self.calls.push(call.with(json!({"tid": request["tid"]})));
        let kernel = kernel(id, "gemm", start * US, dur * US).with(links);
        self.kernels.push(kernel.with(json!({"call_id": id})));
    }

    fn state(&mut self, tid: i64, state: &str, start: i64, dur: i64) {
        self.states
            .push(json!({"pid": 40, "tid": tid, "state": state,
                                "start_ns": EPOCH + start * US, "dur_ns": dur * US}));
    }

    fn trace(self) -> Fixture {
        let trace = Fixture::new();
        let sources = ["ops", "thread_states", "cupti"].into_iter();
        let sources = sources.filter(|&it| it != "cupti" || !self.kernels.is_empty());
        trace.add(
            Table::Sources,
            sources.map(|it| source(it, 0, 10_000_000 * US)),
        );
        trace.add(Table::Steps, self.steps);
        trace.add(Table::Ops, self.ops);
        trace.add(Table::ThreadStates, self.states);
        if !self.kernels.is_empty() {
            trace.add(Table::RuntimeCalls, self.calls);
            trace.add(Table::Kernels, self.kernels);
        }
        trace
    }
}

/// Every 23 ms, a request of 0.3 ms on the host whose kernel ends after 1.3 ms. The host works for
/// `between` before it, and sleeps for the rest.
fn idle_server(between: i64) -> Fixture {
    let mut server = Server::default();
    for start in (1..=20).map(|it| it * 23_000) {
        server.state(41, "running", start - between, between);
        server.request(41, None, start, 300);
        server.kernel(start, start + 10, 1290);
        server.state(41, "sleeping", start + 300, 22_700 - between);
    }
    server.trace()
}

/// Each prompt takes 30 ms, and then each of its `tokens` takes what `decode` gives for its step.
fn language_model(tokens: i64, decode: impl Fn(usize) -> i64) -> Fixture {
    let (mut server, mut now) = (Server::default(), 0);
    for _ in 0..5 {
        for token in 0..=tokens {
            let (phase, dur) = match token {
                0 => ("prefill", 30_000),
                _ => ("decode", decode(server.steps.len())),
            };
            server.request(41, Some(phase), now, dur);
            server.state(41, "running", now + dur, 500);
            now += dur + 500;
        }
        server.state(41, "sleeping", now, 100_000);
        now += 100_000;
    }
    server.trace()
}

fn report(trace: &Fixture) -> Value {
    let mut json = Vec::new();
    Report::of(&trace.open())
        .unwrap()
        .write_json(&mut json)
        .unwrap();
    serde_json::from_slice(&json).unwrap()
}

#[test]
fn a_request_lasts_until_its_own_work_is_done_and_waiting_is_apart() {
    let trace = idle_server(100);
    assert_eq!(
        trace.lines("SELECT steps, p50_ns, max_ns, between_ns / 19, waiting_ns / 19 FROM serving"),
        ["20,1300000.0,1300000,100000,21600000"]
    );
    assert_eq!(
        trace.lines("SELECT cause, total_ns / 19 FROM idle_causes WHERE total_ns > 1e6 ORDER BY 1"),
        ["between_steps,100000", "waiting,21600000"]
    );
    let report = report(&trace);
    assert_eq!(report["verdict"]["bound"], "compute");
    let compute = report["verdict"]["parts"][0]["share"].as_f64().unwrap();
    assert!((compute - 1290.0 / 1395.0).abs() < 1e-3, "{compute}");
    assert!(!report["idle_causes"].to_string().contains("waiting"));
}

#[test]
fn the_hosts_work_between_steps_can_be_the_bottleneck() {
    let verdict = &report(&idle_server(8000))["verdict"];
    assert_eq!(verdict["bound"], "between_steps");
    assert_eq!(verdict["advice"][0]["part"], "between_steps");
}

#[test]
fn the_path_of_a_request_ends_in_its_own_kernel_and_gains_what_that_does() {
    let trace = idle_server(100);
    assert_eq!(
        trace.lines("SELECT sum(dur_ns) / 20 FROM critical_path WHERE kind = 'kernel'"),
        ["1290000"]
    );
    let steps = Steps::of(&trace.open().snapshot().unwrap()).unwrap();
    let replay = steps.replay(&[vec!["gemm=2x".parse().unwrap()]]).unwrap();
    let gain_ns = replay.predictions[0].gain_ns.unwrap();
    assert!((gain_ns - 645e3).abs() < 1e3, "{gain_ns}");
}

#[test]
fn a_server_that_schedules_ahead_takes_the_devices_time_for_each_step() {
    let mut server = Server::default();
    for turn in 0..10 {
        server.request(41, Some("decode"), turn * 1000, 400);
        server.kernel(turn * 1000, 10 + turn * 3000, 3000);
    }
    let times = "SELECT p50_ns, between_ns, waiting_ns FROM serving";
    assert_eq!(server.trace().lines(times), ["3000000.0,0,0"]);
}

#[test]
fn requests_that_overlap_each_go_by_their_own_thread() {
    let mut server = Server::default();
    for start in (0..6).map(|it| it * 20_000) {
        server.request(1, None, start, 10_000);
        server.request(2, None, start + 2000, 3000);
    }
    let trace = server.trace();
    let own = "JOIN steps s USING (rank, step) GROUP BY 1, 2 ORDER BY 1";
    assert_eq!(
        trace.lines(&format!(
            "SELECT tid, cause, sum(total_ns) FROM step_causes {own}"
        )),
        ["1,host_ops,60000000", "2,host_ops,18000000"]
    );
    assert_eq!(
        trace.lines(&format!(
            "SELECT tid, name, sum(p.dur_ns) FROM critical_path p {own}"
        )),
        ["1,op of 1,60000000", "2,op of 2,18000000"]
    );
    let waits = "SELECT waiting_ns, round(waiting_share * 110) FROM serving";
    assert_eq!(trace.lines(waits), ["50000000,50.0"]);
}

#[test]
fn a_request_that_queues_behind_another_threads_kernel_has_that_on_its_path() {
    let mut server = Server::default();
    for start in (0..6).map(|it| it * 20_000) {
        server.request(1, None, start, 100);
        server.kernel(start, start + 10, 5000);
        server.request(2, None, start + 1000, 100);
        server.kernel(start + 1000, start + 5010, 1000);
    }
    let trace = server.trace();
    let paths = "SELECT tid, sum(p.dur_ns) / 6 FROM critical_path p JOIN steps USING (rank, step)
                 WHERE kind = 'kernel' GROUP BY 1 ORDER BY 1";
    assert_eq!(trace.lines(paths), ["1,5000000", "2,5010000"]);
    let busy = &report(&trace)["device_in_steps"];
    assert_eq!(
        [&busy["busy_ns"], &busy["span_ns"]],
        [36_000_000, 36_060_000]
    );
}

#[test]
fn a_step_is_slow_only_beside_others_of_its_phase() {
    let trace = language_model(10, |step| if step == 25 { 12_000 } else { 4000 });
    assert_eq!(
        trace.lines("SELECT step, phase, usual_ns FROM slow_steps"),
        ["25,decode,4000000"]
    );
    let page = Summary::of(&trace.open()).unwrap().to_string();
    let words = |name| {
        let line = page.lines().find(|it| it.trim_start().starts_with(name));
        Vec::from_iter(line.unwrap().split_whitespace().take(4))
    };
    assert_eq!(words("prefill"), ["prefill", "5", "30.0", "ms"], "{page}");
    assert_eq!(words("decode"), ["decode", "50", "4.00", "ms"], "{page}");
}

#[test]
fn a_diff_compares_each_phase_and_says_when_the_load_differs() {
    let [a, b] = [20, 4].map(|tokens| language_model(tokens, |_| 4000));
    let name = Path::new("trace");
    let diff = Diff::of((&a.open(), name), (&b.open(), name), None).unwrap();
    assert!(diff.warnings.concat().contains("compare the phases"));
    let phases = &serde_json::to_value(&diff).unwrap()["phases"];
    let times = phases.as_array().unwrap().iter();
    let mut times = Vec::from_iter(times.map(|it| json!([it["name"], it["a_ns"], it["b_ns"]])));
    times.sort_by_key(Value::to_string);
    assert_eq!(
        times,
        [json!(["decode", 4e6, 4e6]), json!(["prefill", 3e7, 3e7])]
    );
}
