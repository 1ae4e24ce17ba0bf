//! Each test changes a healthy job in one way.

use super::*;
use crate::facts::*;

const MS: i64 = 1_000_000;

pub(super) fn listed<T>(rows: Vec<T>) -> Listed<T> {
    Listed { rows, left_out: 0 }
}

/// Ten steps of 100 ms, in which the device spends these percentages.
pub(super) fn job(compute: i64, communication: i64, copies: i64) -> Report {
    let [compute_ns, communication_ns, memory_ns] =
        [compute, communication, copies].map(|it| it * 10 * MS);
    let busy_ns = compute_ns + communication_ns + memory_ns;
    let time = DeviceTime {
        span_ns: 1000 * MS,
        busy_ns,
        idle_ns: 1000 * MS - busy_ns,
        compute_ns,
        communication_ns,
        memory_ns,
        overlap_ns: 0,
        exposed_communication_ns: communication_ns,
        exposed_memory_ns: memory_ns,
        starved_ns: Some(1000 * MS - busy_ns),
    };
    let steps = Some(Steps {
        steps: 10,
        probed: 10,
        total_ns: 1000 * MS,
        host_total_ns: 1000 * MS,
        median_ns: 100e6,
        ..Steps::default()
    });
    let kernel = Kernel {
        name: "gemm".into(),
        category: "matmul".into(),
        total_ns: compute_ns,
        ..Kernel::default()
    };
    let op = Operator {
        kind: "op".into(),
        name: "aten::mm".into(),
        self_host_ns: Some(MS),
        ..Operator::default()
    };
    let report = Report {
        complete: true,
        processes: listed(vec![Process {
            command: "python train.py --lr=3".into(),
            ..Process::default()
        }]),
        steps: steps.clone(),
        device: Some(time.clone()),
        launches: Some(Launches {
            empty_queue_share: 0.9,
            ..Launches::default()
        }),
        ranks: listed(vec![Rank {
            steps,
            device: Some(time.clone()),
            ..Rank::default()
        }]),
        devices: listed(vec![Device {
            in_steps: Some(time.clone()),
            time,
            ..Device::default()
        }]),
        operators: listed(vec![op]),
        kernels: listed(vec![kernel]),
        categories: vec![Category {
            category: "matmul".into(),
            calls: 20_000,
            total_ns: compute_ns,
            tensor_core_ns: compute_ns,
            ..Category::default()
        }],
        ..Report::default()
    };
    with_host(report, 0, 0, 70)
}

/// The host spends these percentages, and the rest between ops.
pub(super) fn with_host(mut report: Report, input: i64, sync: i64, ops: i64) -> Report {
    report.host = Some(HostTime {
        steps: 10,
        covered_ns: 1000 * MS,
        dataloader_ns: Some(input * 10 * MS),
        sync_ns: Some(sync * 10 * MS),
        ops_ns: Some(ops * 10 * MS),
        calls_ns: Some(0),
        outside_ns: (100 - input - sync - ops) * 10 * MS,
    });
    report
}

fn bound(report: &Report) -> Bound {
    Verdict::of(report).bound
}

fn says(lines: &[String], text: &str) -> bool {
    lines.iter().any(|line| line.contains(text))
}

fn lose(report: &mut Report, reason: &str, count: i64) {
    report.losses.rows.push(LossCount {
        source: "cupti".into(),
        reason: reason.into(),
        count,
    });
}

#[test]
fn a_healthy_job_gets_no_complaint_however_long_its_host_waits() {
    for report in [job(96, 1, 1), with_host(job(96, 1, 1), 30, 60, 5)] {
        let verdict = Verdict::of(&report);
        assert_eq!(
            verdict.headline,
            "The job is bound by the GPU, as it should be: it computes for 96% of the step."
        );
        assert_eq!((verdict.advice, verdict.caveats), (vec![], vec![]));
    }
}

#[test]
fn the_largest_loss_is_the_verdict_from_a_quarter_of_the_step() {
    assert_eq!(bound(&job(70, 30, 0)), Bound::Communication);
    assert_eq!(bound(&job(40, 26, 34)), Bound::Copies);
    let verdict = Verdict::of(&job(65, 12, 23));
    assert_eq!(verdict.bound, Bound::Compute);
    let stakes = verdict
        .advice
        .iter()
        .filter_map(|it| it.step_ns.map(f64::round));
    assert_eq!(stakes.collect::<Vec<_>>(), [23e6, 12e6]);
}

#[test]
fn idle_time_goes_to_what_the_host_does() {
    for (input, sync, ops, expected) in [
        (35, 30, 20, Bound::Input),
        (5, 45, 40, Bound::Syncs),
        (5, 5, 70, Bound::Launches),
        (5, 5, 15, Bound::Python),
    ] {
        assert_eq!(bound(&with_host(job(60, 0, 0), input, sync, ops)), expected);
    }
    let mut few_kernels = job(60, 0, 0);
    few_kernels.categories[0].calls = 100;
    assert_eq!(bound(&few_kernels), Bound::HostOps);
}

#[test]
fn without_ops_only_tiny_kernels_explain_idle_time() {
    let mut report = Report {
        host: None,
        operators: listed(vec![]),
        ..job(30, 0, 0)
    };
    let verdict = Verdict::of(&report);
    assert_eq!(verdict.bound, Bound::Host);
    assert!(verdict.advice[0].text.contains("--level standard"));
    report.categories[0].short_calls = 15_000;
    assert_eq!(bound(&report), Bound::Launches);
}

#[test]
fn queued_work_that_does_not_start_is_not_blamed_on_a_host_that_is_ahead() {
    let mut report = job(60, 0, 0);
    report.launches.as_mut().unwrap().empty_queue_share = 0.01;
    report.devices.rows[0].in_steps.as_mut().unwrap().starved_ns = Some(0);
    assert_eq!(bound(&report), Bound::Launches);
    assert_eq!(bound(&with_host(report.clone(), 0, 50, 40)), Bound::Gaps);
    report.launches.as_mut().unwrap().mean_queue_depth = 500.0;
    assert_eq!(bound(&report), Bound::Gaps);
}

#[test]
fn devices_of_one_process_may_take_turns_or_stand_by() {
    let mut report = job(48, 0, 0);
    report.devices.rows.push(report.devices.rows[0].clone());
    assert_eq!(bound(&report), Bound::Launches);
    report.ranks.rows[0].device = job(96, 0, 0).device;
    assert_eq!(bound(&report), Bound::Turns);

    let mut report = job(96, 0, 0);
    report.devices.rows.extend(job(1, 0, 0).devices.rows);
    assert_eq!(bound(&report), Bound::Compute);
}

#[test]
fn the_rank_that_communicates_least_is_waited_for() {
    let (mut report, mut late) = (job(40, 60, 0), job(90, 10, 0));
    (late.ranks.rows[0].rank, late.devices.rows[0].rank) = (5, 5);
    report.ranks.rows.extend(late.ranks.rows);
    report.devices.rows.extend(late.devices.rows);
    assert!(says(
        &Verdict::of(&report).evidence,
        "Rank 5 communicates for 100 ms"
    ));
}

#[test]
fn steps_that_end_before_their_work_runs_are_not_the_measure() {
    let mut report = job(98, 0, 0);
    report.devices.rows[0].in_steps = job(20, 0, 0).device;
    assert_eq!(bound(&report), Bound::Launches);
    report.steps.as_mut().unwrap().steps = 1;
    assert_eq!(bound(&report), Bound::Compute);
}

#[test]
fn idle_time_is_doubted_where_the_trace_may_have_made_it() {
    let inflated = |share| {
        let total = Inflation {
            part: "total".into(),
            share: Some(share),
            low: Some(0.01),
            ..Inflation::default()
        };
        Verdict::of(&Report {
            inflation: listed(vec![total]),
            ..job(70, 0, 0)
        })
    };
    assert_eq!(inflated(0.35).bound, Bound::Unknown);
    assert_eq!(inflated(0.05).bound, Bound::Launches);
    assert!(says(&inflated(0.05).caveats, "5% longer"));

    let mut report = job(70, 0, 0);
    lose(&mut report, "kernel without call", 5_000);
    lose(&mut report, "launch not reported", 7);
    let verdict = Verdict::of(&report);
    assert_eq!(verdict.bound, Bound::Launches);
    for note in [
        "7 launch not reported",
        "5,000 of 20,000",
        "A profiler slows the host",
    ] {
        assert!(says(&verdict.caveats, note), "{note}");
    }
    let mut cut_short = report.clone();
    lose(&mut report, "launch not reported", 5_000);
    assert_eq!(bound(&report), Bound::Unknown);
    lose(&mut cut_short, "file cut short", 1);
    cut_short.losses.rows[2].source = "import".into();
    assert_eq!(bound(&cut_short), Bound::Unknown);
}

#[test]
fn a_few_kernels_without_steps_tell_nothing() {
    let mut report = Report {
        steps: None,
        ..job(100, 0, 0)
    };
    assert!(Verdict::of(&report).headline.ends_with("100% of the time."));
    report.categories[0].calls = 3;
    assert_eq!(bound(&report), Bound::Unknown);
    assert_eq!(bound(&Report::default()), Bound::Unknown);
}

#[test]
fn a_job_is_on_the_cpu_only_if_its_device_was_watched_or_unused() {
    let missing = |note: &str| {
        let source = SourceStatus {
            source: "cupti".into(),
            missing: true,
            note: Some(note.into()),
            ranks: 1,
        };
        Verdict::of(&with_host(
            Report {
                sources: listed(vec![source]),
                ..Report::default()
            },
            60,
            0,
            30,
        ))
    };
    let verdict = missing("the job has not used a GPU");
    assert_eq!(verdict.bound, Bound::Input);
    assert!(
        verdict
            .headline
            .ends_with("60% of its time in the input pipeline.")
    );
    let verdict = missing("CUPTI is taken");
    assert_eq!(verdict.bound, Bound::Unknown);
    assert!(says(&verdict.evidence, "CUPTI is taken"));
}

#[test]
fn tensor_cores_are_suggested_only_where_names_show_their_absence() {
    let mut report = job(96, 0, 0);
    report.categories[0].tensor_core_ns = 0;
    assert!(Verdict::of(&report).advice[0].text.contains("Tensor Cores"));
    report.categories[0].tensor_core_unknown_ns = report.categories[0].total_ns;
    assert_eq!(Verdict::of(&report).advice, []);
}

#[test]
fn ncu_is_for_nvidias_compute_kernels() {
    let hottest = |report: &Report| Verdict::of(report).hottest_kernel.unwrap();
    let mut report = job(40, 50, 0);
    let nccl = Kernel {
        name: "ncclKernel".into(),
        category: "communication".into(),
        ..Kernel::default()
    };
    report.kernels.rows.insert(0, nccl);
    assert_eq!(
        hottest(&report).command.unwrap(),
        "ncu --set full -c 3 -k gemm python train.py --lr=3"
    );
    report.processes.rows[0].command = "python -c import x; x.y()".into();
    assert!(
        hottest(&report)
            .command
            .unwrap()
            .ends_with("gemm YOUR_COMMAND")
    );

    report.devices.rows[0].name = Some("AMD Instinct MI300X".into());
    for (tool, profiler) in [("pytorch", "rocprof-compute"), ("ascend", "msprof")] {
        report.processes.rows[0].tool = Some(tool.into());
        assert_eq!(hottest(&report).command, None);
        assert!(hottest(&report).text.contains(profiler));
    }
}

#[test]
fn advice_fits_the_job_and_what_the_trace_has() {
    let advice = |report: &Report| Verdict::of(report).advice.remove(0).text;
    let mut report = job(50, 50, 0);
    assert!(!advice(&report).contains("DDP"));
    report.steps.as_mut().unwrap().sources = "optimizer".into();
    assert!(advice(&report).contains("DDP"));

    let mut report = with_host(job(30, 0, 0), 0, 0, 10);
    assert!(advice(&report).contains("--stacks"));
    report.sources.rows.push(SourceStatus {
        source: "stacks".into(),
        ..SourceStatus::default()
    });
    assert!(advice(&report).contains("the source lines"));

    report.kernels.rows[0].total_ns /= 30;
    let hottest = Verdict::of(&report).hottest_kernel.unwrap();
    assert!(hottest.command.is_none() && hottest.text.contains("1% of the step"));
}

#[test]
fn a_job_that_replays_graphs_is_not_told_to_use_them() {
    let mut report = job(30, 0, 0);
    report.launch_call = Some("cudaLaunchKernel".into());
    assert!(report.advice("launch_bound").contains("use CUDA graphs"));
    report.replays_graphs = true;
    assert!(report.advice("launch_bound").contains("outside them"));
}
