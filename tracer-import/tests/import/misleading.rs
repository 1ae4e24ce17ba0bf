//! Traces whose plain figures would mislead `report` or `diff`.

use serde_json::{Value, json};

use crate::checks::{assert_has, assert_lacks, assert_near, assert_starts, items, number, text};
use crate::imported::{Imported, diff, diff_with_limit, gate, import, import_events};
use crate::inputs::{With, launch, launched, span, step};
use crate::samples;

/// One host thread and two devices, as torch.profiler records them. Times are microseconds.
struct Job {
    events: Vec<Value>,
    now: i64,
    busy_until: [i64; 2],
}

impl Job {
    fn new() -> Self {
        Self {
            events: Vec::new(),
            now: 1_000_000,
            busy_until: [0; 2],
        }
    }

    fn launch(&mut self, duration: i64) {
        self.launch_on(0, "gemm", duration);
    }

    fn launch_on(&mut self, device: usize, name: &str, duration: i64) {
        let (id, start) = (
            self.events.len() + 1,
            self.busy_until[device].max(self.now + 8),
        );
        self.events.extend([
            span("cpu_op", "aten::mm", self.now, 10),
            launched(name, start, duration, id).args(json!({"device": device})),
            launch(self.now + 2, 5, id),
        ]);
        self.busy_until[device] = start + duration;
        self.now += 50;
    }

    fn wait(&mut self) {
        self.now = self.busy_until.into_iter().fold(self.now, i64::max);
    }

    fn steps(mut self, count: usize, body: impl Fn(&mut Self, usize)) -> Imported {
        for number in 0..count {
            let start = self.now;
            body(&mut self, number);
            self.events.push(step(number, start, self.now - start));
        }
        import_events(&self.events)
    }
}

/// Each step waits for one kernel.
fn steps_of(milliseconds: &[i64]) -> Imported {
    Job::new().steps(milliseconds.len(), |job, step| {
        job.launch(1000 * milliseconds[step]);
        job.wait();
    })
}

#[test]
fn the_gate_judges_a_host_that_runs_ahead_by_its_device() {
    let ahead = |us| Job::new().steps(10, |job, _| job.launch(us));
    assert_eq!(gate(&ahead(10_000), &ahead(20_000)), "regressed");
    assert_eq!(gate(&ahead(10_000), &steps_of(&[10; 10])), "passed");
}

#[test]
fn an_erratic_regression_does_not_hide_in_its_own_noise() {
    let a = steps_of(&[100, 101, 99]);
    assert_eq!(gate(&a, &steps_of(&[180, 280, 200])), "regressed");
    assert_eq!(gate(&a, &steps_of(&[100, 280, 200])), "cannot_judge");
}

#[test]
fn a_regression_does_not_hide_behind_a_slow_first_step() {
    let [a, b] = [100, 125].map(|ms| steps_of(&[&[2000][..], &[ms; 9]].concat()));
    assert_eq!(gate(&a, &b), "regressed");
    let (a, b) = (steps_of(&[50, 20, 20, 20]), steps_of(&[55, 25, 25, 25]));
    assert_eq!(gate(&a, &b), "cannot_judge");
}

#[test]
fn rare_syncs_and_a_backlog_leave_the_devices_pace() {
    for (sync_every, backlog_us) in [(5, 0), (1, 200_000), (99, 200_000)] {
        let [a, b] = [5000, 5500].map(|kernel_us| {
            let mut job = Job::new();
            job.busy_until[0] = job.now + backlog_us;
            job.steps(10, |job, step| {
                (0..4).for_each(|_| job.launch(kernel_us));
                if (step + 1) % sync_every == 0 {
                    job.wait();
                }
            })
        });
        let steps = &a.report()["steps"];
        assert_near(&steps["min_ns"], 20e6, 2e5);
        assert_near(&steps["max_ns"], 20e6, 2e5);
        assert_eq!(gate(&a, &b), "regressed");
    }
}

#[test]
fn steps_at_the_ends_that_do_next_to_nothing_are_none() {
    let trace = Job::new().steps(5, |job, step| {
        match step {
            0 => {}
            4 => job.launch(3),
            _ => {
                (0..20).for_each(|_| job.launch(1000));
                job.now += 20_000;
            }
        }
        job.now += 10;
        job.busy_until[0] = job.now;
    });
    assert_eq!(trace.report()["steps"]["steps"], 3);
}

#[test]
fn rare_stalls_that_are_removed_are_a_change() {
    let mut stalling = [10; 60];
    (stalling[20], stalling[51]) = (900, 700);
    let found = diff_with_limit(&steps_of(&stalling), &steps_of(&[10; 60]), Some(0.05));
    assert_starts(&found["conclusion"], "B loses less time to long stalls");
    assert_eq!(number(&found["a"]["tail"]["stalls"]), 2.0);
    assert_eq!(number(&found["b"]["tail"]["stalls"]), 0.0);
    assert!(found["gate"]["outcome"] == "passed" || found["gate"]["outcome"] == "inconclusive");
    let conclusion = text(&found["conclusion"]);
    let (low, _) = conclusion
        .split_once("interval ")
        .unwrap()
        .1
        .split_once('%')
        .unwrap();
    let low: f64 = low.parse().unwrap();
    assert!(-100.0 < low && low < -70.0, "{conclusion}");
}

#[test]
fn the_parts_of_a_change_add_up_and_name_the_input() {
    let [a, b] = [(80_000, 20_000), (50, 19_000)].map(|(loader_us, kernel_us)| {
        Job::new().steps(8, |job, _| {
            let fetch = span(
                "user_annotation",
                "enumerate(DataLoader)#next",
                job.now,
                loader_us,
            );
            job.events.push(fetch);
            job.now += loader_us;
            job.launch(kernel_us);
            job.wait();
        })
    });
    let found = diff(&a, &b);
    let parts = items(&found["parts"]).iter();
    let sum: f64 = parts.clone().map(|it| number(&it["change_ns"])).sum();
    assert_near(&found["step_time"]["change_ns"], sum, 1e-6 * sum.abs());
    let changes: Value = parts
        .map(|it| (text(&it["name"]), it["change_ns"].clone()))
        .collect();
    assert_eq!(number(&changes["dataloader"]), -79_950_000.0);
    assert_eq!(number(&changes["device: compute"]), -1_000_000.0);
    assert_has(&found["conclusion"], "the input pipeline");
    assert_lacks(&found["conclusion"], "aten::mm");
}

#[test]
fn an_ops_calls_are_not_its_kernels_and_memsets() {
    let trace = Job::new().steps(4, |job, step| {
        job.events.extend([
            launch(job.now + 1, 1, 1000 + step).with(json!({"name": "cudaMemsetAsync"})),
            launched("Memset", job.now + 3, 1, 1000 + step).with(json!({"cat": "gpu_memset"})),
        ]);
        job.launch(100);
        job.wait();
    });
    let found = diff(&trace, &trace);
    let [row] = items(&found["ops_on_device"]) else {
        panic!("{found}")
    };
    assert_eq!(row["name"], "aten::mm");
    assert_eq!(
        (number(&row["a_calls"]), number(&row["a_ns"])),
        (1.0, 101_000.0)
    );
}

#[test]
fn a_device_that_ran_almost_nothing_does_not_halve_busy_time() {
    let b = Job::new().steps(5, |job, step| {
        job.launch(100_000);
        if step == 0 {
            job.launch_on(1, "gemm", 1);
        }
        job.wait();
    });
    let busy = &diff(&steps_of(&[100; 5]), &b)["busy_time"];
    assert_near(
        &busy["b_ns"],
        number(&busy["a_ns"]),
        1e-3 * number(&busy["a_ns"]),
    );
}

#[test]
fn work_that_runs_after_the_hosts_steps_still_counts() {
    let trace = Job::new().steps(3, |job, _| {
        (0..19).for_each(|_| job.launch(200));
        job.launch_on(0, "ncclDevKernel_AllReduce_Sum_f32_RING_LL", 16_000);
    });
    assert_eq!(trace.verdict()["bound"], "communication");
}

#[test]
fn gaps_before_work_without_a_launch_are_doubted() {
    let trace = Job::new().steps(5, |job, _| {
        job.now += 50_000;
        job.launch(500);
        let call = job.events.pop().unwrap();
        assert_eq!(call["cat"], "cuda_runtime");
        (1..20).for_each(|_| job.launch(500));
        job.wait();
    });
    assert_has(&trace.verdict()["caveats"], "no recorded launch");
}

#[test]
fn collectives_count_as_such_on_ascend_and_on_gloo() {
    let Some(real) = samples::folder("real") else {
        return;
    };
    let ascend = import(real.join("ascend-level1-rank0.json.gz")).verdict();
    assert_eq!(ascend["bound"], "communication");
    let gloo = import(real.join("cpu-only-rank34.json.gz")).verdict();
    assert_has(&gloo["evidence"], "gloo:all_reduce");
}
