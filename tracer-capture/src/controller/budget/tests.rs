use super::*;
use crate::controller::meter::Meter;
use crate::controller::{Observations, Usage};

const STEP_NS: i64 = 10_000_000;
/// Ten minutes.
const STEPS: i64 = 60_000;

/// A rank whose costs are the meter's prices.
#[derive(Clone, Copy, Default)]
struct Job {
    node: usize,
    first_step: i64,
    ops: u64,
    launches: u64,
    /// Whenever CUPTI starts.
    stall_ns: i64,
    cupti_lingers: bool,
    /// It does nothing for this many steps' time, which is not counted.
    idle_steps: i64,
    /// Of uprobes, in every step.
    hits: u64,
}

#[derive(Debug)]
struct Outcome {
    inflation: f64,
    /// The shares of the first rank's steps with ops, and with the device.
    probed: f64,
    watched: f64,
    plan: Option<Plan>,
}

/// Runs ranks that wait for each other at the end of every step, under a budget of 1%.
fn run(jobs: &[Job]) -> Outcome {
    const EPOCH_NS: i64 = 1_800_000_000_123_456_789;
    let budgets = [(); 4].map(|()| Budget::new(0.01));
    let mut ranks: Vec<_> = jobs.iter().map(|_| None).collect();
    let (mut now_ns, mut probed, mut watched, mut plan) = (EPOCH_NS, 0.0, 0.0, None);
    let (mut before_ns, mut unheard) = (now_ns, (0, Vec::new()));
    for step in 0..STEPS + jobs[0].idle_steps {
        let (mut dur_ns, mut switched) = (STEP_NS, Vec::new());
        for (job, rank) in jobs
            .iter()
            .zip(&mut ranks)
            .filter(|it| it.0.first_step <= step)
        {
            let (budget, meter, usage, last) = rank.get_or_insert_with(|| {
                let (budget, usage) = (budgets[job.node].join(now_ns), Usage::default());
                (budget, Meter::new(now_ns, usage), usage, Mode::ALL)
            });
            let was_stalled = now_ns - before_ns > 2 * STEP_NS;
            let seen = Observations {
                usage: *usage,
                actual: Some(*last).filter(|_| !was_stalled),
                is_whole: *last == Mode::ALL,
                cupti_lingers: job.cupti_lingers,
                ..Observations::default()
            };
            let (mode, chosen) = budget.mode(now_ns, meter.costs(now_ns, &seen, None));
            if step < job.idle_steps {
                continue;
            }
            usage.hits += job.hits;
            let ops = job.ops * u64::from(mode.ops);
            usage.stubbed += ops;
            usage.launches += job.launches * u64::from(mode.device);
            let launches = job.launches * u64::from(mode.device || job.cupti_lingers);
            let stall_ns = job.stall_ns * i64::from(mode.device && !last.device);
            dur_ns = dur_ns.max(STEP_NS + stall_ns + (250 * ops + 4_000 * launches) as i64);
            if switched.is_empty() {
                probed += f64::from(mode.ops) / STEPS as f64;
                watched += f64::from(mode.device) / STEPS as f64;
                plan = chosen.or(plan);
            }
            switched.push(std::mem::replace(last, mode) != mode);
        }
        // A step is heard of only after it has ended.
        let (last_ns, switched) = std::mem::replace(&mut unheard, (dur_ns, switched));
        for ((_, meter, ..), was_switching) in ranks.iter_mut().flatten().zip(switched) {
            meter.saw_step(last_ns, was_switching);
        }
        (before_ns, now_ns) = (now_ns, now_ns + dur_ns);
    }
    Outcome {
        inflation: (now_ns - EPOCH_NS - jobs[0].idle_steps * STEP_NS) as f64
            / (STEPS * STEP_NS) as f64
            - 1.0,
        probed,
        watched,
        plan,
    }
}

fn job(ops: u64, launches: u64) -> Job {
    Job {
        ops,
        launches,
        ..Job::default()
    }
}

#[test]
fn what_fits_is_recorded_without_a_break() {
    let it = run(&[job(100, 10)]);
    assert_eq!(it.plan, Some(Plan::Everything));
    assert!(it.probed > 0.999_999 && it.inflation < 0.01, "{it:?}");
}

#[test]
fn a_cheap_cupti_stays_on_and_operators_get_the_rest() {
    let it = run(&[job(4_000, 5)]);
    assert!((0.004..0.01).contains(&it.inflation), "{it:?}");
    assert!(it.probed > 0.01 && it.watched > 0.999, "{it:?}");
}

#[test]
fn a_dear_cupti_is_sampled_and_its_stalls_are_paid_for() {
    for stall_ns in [0, 300_000_000] {
        let it = run(&[Job {
            stall_ns,
            ..job(500, 200)
        }]);
        assert!((0.001..0.01).contains(&it.inflation), "{it:?}");
        assert!(it.probed > 0.002 && it.watched < 0.1, "{it:?}");
    }
}

#[test]
fn a_cupti_that_stays_attached_is_paid_for_in_the_rests() {
    let lingering = |launches| Job {
        cupti_lingers: true,
        ..job(4_000, launches)
    };
    let it = run(&[lingering(18)]);
    assert!(it.inflation < 0.01 && it.probed > 0.002, "{it:?}");
    let it = run(&[lingering(200)]);
    assert_eq!(it.plan, Some(Plan::Nothing));
    assert!(it.probed < 0.002, "only the first burst: {it:?}");
}

#[test]
fn a_long_start_up_buys_no_more_than_a_short_one() {
    let it = run(&[Job {
        idle_steps: STEPS,
        ..job(500, 100)
    }]);
    assert!((0.001..0.01).contains(&it.inflation), "{it:?}");
}

#[test]
fn steps_that_are_too_dear_to_watch_leave_nothing() {
    let it = run(&[Job {
        hits: 30,
        ..job(500, 0)
    }]);
    assert_eq!(it.plan, Some(Plan::Nothing));
}

#[test]
fn a_checkpoint_that_spans_a_switch_is_not_charged() {
    let mut meter = Meter::new(0, Usage::default());
    meter.saw_step(STEP_NS, false);
    meter.saw_step(3_000 * STEP_NS, true);
    let seen = Observations {
        actual: Some(Mode::OFF),
        ..Observations::default()
    };
    assert!(meter.costs(1, &seen, None).spent_ns < 10.0 * STEP_NS as f64);
}

#[test]
fn ranks_that_wait_for_each_other_keep_to_one_budget() {
    for seed in 0..8 {
        let mut random = fastrand::Rng::with_seed(seed);
        let jobs: Vec<_> = (0..8)
            .map(|rank| Job {
                node: rank / 2,
                first_step: random.i64(0..300) * rank.min(1) as i64,
                ..job(random.u64(1_000..2_000), random.u64(100..200))
            })
            .collect();
        let it = run(&jobs);
        assert!(it.inflation < 0.01 && it.probed > 0.01, "{seed}: {it:?}");
    }
}

#[test]
fn a_measurement_corrects_the_prices_only_as_far_as_it_is_sure() {
    let believed = |measured| {
        let seen = Observations {
            usage: Usage {
                launches: 25_000,
                ..Usage::default()
            },
            actual: Some(Mode::ALL),
            is_whole: true,
            ..Observations::default()
        };
        let costs = Meter::new(0, Usage::default()).costs(1_000_000_000, &seen, measured);
        (1000.0 * costs.device).round()
    };
    let intervals = [(-0.2, 0.3), (0.02, 0.04), (0.2, 0.3), (-0.2, -0.1)];
    assert_eq!(believed(None), 100.0);
    assert_eq!(
        intervals.map(Some).map(believed),
        [100.0, 40.0, 200.0, 25.0]
    );
}
