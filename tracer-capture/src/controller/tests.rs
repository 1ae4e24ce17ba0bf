//! The controller against a made-up job, whose sources answer late and whose faults come at random.

mod shapes;

use std::ops::Range;

use fastrand::Rng;
use tracer_store::rows::{StepRow, StepSource};

use super::shapes::SHAPES_NS;
use super::*;
use crate::windows::{Windows, parse_durations, parse_steps};

const MS: i64 = 1_000_000;
const SECOND: i64 = 1_000 * MS;
const EPOCH_NS: i64 = 1_800_000_000 * SECOND;

/// A source that does as it is told, after a while.
#[derive(Clone, Copy, Default)]
struct Switch {
    is_wanted: bool,
    done_ns: i64,
}

impl Switch {
    fn set(&mut self, is_wanted: bool, done_ns: i64) {
        if self.is_wanted != is_wanted {
            *self = Self { is_wanted, done_ns };
        }
    }

    fn is_on(self, now_ns: i64) -> Option<bool> {
        (now_ns >= self.done_ns).then_some(self.is_wanted)
    }
}

/// Its costs are the meter's prices.
#[derive(Clone, Copy)]
struct Job {
    step_ns: i64,
    ops: u64,
    launches: u64,
    /// For CUPTI to go on or off, and for the sidecar to leave.
    cupti_ns: i64,
    /// For one operator's shapes.
    shapes_ns: u64,
}

impl Job {
    fn any(random: &mut Rng) -> Self {
        Self {
            step_ns: random.i64(5 * MS..60 * MS),
            ops: random.u64(100..5_000),
            launches: random.u64(1..200),
            cupti_ns: random.i64(0..SECOND),
            shapes_ns: 0,
        }
    }
}

struct Run<'a> {
    controller: Controller<'a>,
    actions: Vec<(i64, Action)>,
    /// Those since recording began. `probed` tells whether everything was on throughout.
    steps: Vec<StepRow>,
    /// How many operators of each have shapes.
    shapes: Vec<u64>,
}

impl Run<'_> {
    fn time_of(&self, is_it: impl Fn(&Action) -> bool) -> Option<i64> {
        Some(self.actions.iter().find(|it| is_it(&it.1))?.0)
    }

    fn recorded(&self) -> Range<i64> {
        let begin_ns = self.time_of(|it| matches!(it, Action::Begin(_)));
        begin_ns.unwrap()..self.time_of(|it| matches!(it, Action::End(_))).unwrap()
    }

    fn has_warned(&self, words: &str) -> bool {
        let warning =
            self.time_of(|it| matches!(it, Action::Warn(_, note) if note.contains(words)));
        warning.is_some()
    }
}

fn settings<'a>() -> Settings<'a> {
    Settings {
        duration: None,
        baseline: None,
        windows: None,
        budget: None,
        was_running: true,
        provider: OpsProvider::Sidecar,
        has_probes: true,
        needs_sidecar: false,
    }
}

/// `disturb` may change what the controller is told at each time since the start.
fn run<'a>(
    settings: Settings<'a>,
    job: Job,
    mut disturb: impl FnMut(i64, &mut Observations),
) -> Run<'a> {
    let mut controller = Controller::new(settings);
    let (mut actions, mut steps) = (Vec::new(), Vec::new());
    let (mut ops, mut cupti) = (Switch::default(), Switch::default());
    let (mut usage, mut cupti_since_ns) = (Usage::default(), None);
    let (mut begin_ns, mut gone_ns) = (i64::MAX, i64::MAX);
    let (mut shapes, mut sample, mut sampled_from_ns) = (Vec::new(), 0, 0);
    let (mut number, mut start_ns) = (0, EPOCH_NS);
    for now_ns in (EPOCH_NS..EPOCH_NS + 900 * SECOND).step_by(10 * MS as usize) {
        let mut ended = Vec::new();
        loop {
            let spans = job.ops * u64::from(ops.is_wanted);
            let launches = job.launches * u64::from(cupti.is_wanted);
            let dur_ns = job.step_ns + (250 * spans + 4_000 * launches) as i64;
            let part = ((start_ns + dur_ns - sampled_from_ns) as f64 / dur_ns as f64).min(1.0);
            let described = sample.min((part * spans as f64) as u64);
            let dur_ns = dur_ns + (job.shapes_ns * described) as i64;
            if start_ns + dur_ns > now_ns {
                break;
            }
            sample -= described;
            // The step probe is always on.
            usage.stubbed += spans + 1;
            usage.launches += launches;
            let step = StepRow {
                step: number,
                start_ns,
                dur_ns,
                probed: [ops, cupti]
                    .iter()
                    .all(|it| it.is_on(start_ns) == Some(true)),
                source: StepSource::Optimizer,
                microbatches: None,
                tid: None,
                phase: None,
            };
            if begin_ns == i64::MAX || start_ns >= begin_ns {
                steps.extend((start_ns >= begin_ns).then_some(step));
                shapes.extend((start_ns >= begin_ns).then_some(described));
                ended.push(WatchedStep {
                    row: step,
                    ops: spans,
                    is_unmarked: false,
                });
                number += 1;
            }
            start_ns += dur_ns;
        }
        let actual = ops.is_on(now_ns).zip(cupti.is_on(now_ns));
        let actual = actual.map(|(ops, device)| Mode { ops, device });
        if cupti.is_on(now_ns) == Some(true) {
            cupti_since_ns.get_or_insert(now_ns);
        }
        let mut seen = Observations {
            has_rank: true,
            steps: ended,
            step_shift: Some(0),
            usage,
            actual,
            is_whole: actual == Some(Mode::ALL),
            covered_from_ns: if ops.is_wanted { ops.done_ns } else { i64::MAX },
            has_tier: true,
            is_starting: actual.is_none(),
            is_sidecar_gone: now_ns >= gone_ns,
            cupti_is_on: cupti.is_on(now_ns),
            cupti_since_ns,
            is_cupti_joining: cupti.is_wanted && cupti_since_ns.is_none(),
            ..Observations::default()
        };
        disturb(now_ns - EPOCH_NS, &mut seen);
        for action in controller.tick(now_ns, &seen) {
            match action {
                Action::Switch(mode) => {
                    ops.set(mode.ops, now_ns + 50 * MS);
                    cupti.set(mode.device, now_ns + job.cupti_ns);
                }
                Action::Begin(time_ns) => (begin_ns, number) = (time_ns, 0),
                Action::SampleShapes(ops) => (sample, sampled_from_ns) = (ops, now_ns),
                Action::Leave => gone_ns = now_ns + job.cupti_ns,
                _ => {}
            }
            actions.push((now_ns - EPOCH_NS, action));
        }
        if let Some((_, Action::Done(_))) = actions.last() {
            seen.steps.clear();
            seen.sidecar_failure = Some("too late".into());
            assert_eq!(controller.tick(now_ns + SECOND, &seen), []);
            return Run {
                controller,
                actions,
                steps,
                shapes,
            };
        }
    }
    panic!("the capture never ended");
}

/// Checks the order of the actions against the module's invariants, and returns the ending.
fn check_order(run: &Run, mut provider: OpsProvider, has_probes: bool) -> Ending {
    let (mut mode, mut reached) = (Mode::OFF, 0);
    for (_, action) in &run.actions {
        let place = match *action {
            Action::Ready => 1,
            Action::Begin(_) => 2,
            Action::Announce => 3,
            Action::End(_) => 4,
            Action::Leave => 5,
            Action::Done(_) => 6,
            _ => 0,
        };
        assert!(reached < 6 && (place == 0 || place > reached), "{action:?}");
        match *action {
            Action::Switch(next) => {
                let adds = next.ops && !mode.ops || next.device && !mode.device;
                assert!(next != mode && !(adds && reached >= 4));
                mode = next;
            }
            Action::HandOver(next) => {
                assert_eq!(provider, OpsProvider::Sidecar);
                assert_eq!(
                    next,
                    [OpsProvider::Nobody, OpsProvider::Uprobes][usize::from(has_probes)]
                );
                provider = next;
            }
            Action::SampleShapes(_) => assert!(mode.ops && (2..4).contains(&reached)),
            Action::Begin(_) => assert_eq!(mode, Mode::ALL),
            Action::Announce | Action::End(_) => assert!(reached >= 2),
            Action::Leave => assert_eq!(mode, Mode::OFF),
            Action::Done(ending) => {
                let has_end = run.time_of(|it| matches!(it, Action::End(_))).is_some();
                assert_eq!((reached, has_end), (5, ending == Ending::Recorded));
                return ending;
            }
            _ => {}
        }
        reached = reached.max(place);
    }
    unreachable!("a run ends with Done")
}

#[test]
fn whatever_happens_the_job_is_left_in_good_order_and_in_time() {
    type Fault = fn(&mut Observations);
    const FAULTS: [Fault; 14] = [
        |it| it.has_exited = true,
        |it| it.must_end = true,
        |it| it.is_unwanted = true,
        |it| it.must_wait = true,
        |it| it.has_rank = false,
        |it| it.may_be_launcher = true,
        |it| it.is_behind = true,
        |it| it.has_tier = false,
        |it| it.cupti_lingers = true,
        |it| it.step_shift = None,
        |it| it.steps.clear(),
        |it| it.sidecar_failure = Some("it has left".into()),
        |it| (it.is_stopped, it.is_sidecar_gone) = (true, false),
        |it| (it.is_starting, it.is_sidecar_gone, it.cupti_is_on) = (true, false, None),
    ];
    let mut endings = Vec::new();
    for seed in 0..1_000 {
        let random = &mut Rng::with_seed(seed);
        let windows = [parse_steps("3-5,90"), parse_durations("1-2")].map(Result::unwrap);
        let (budget, pace) = (Budget::new(0.01), random.usize(..4));
        let has_probes = random.bool();
        let provider = match has_probes && random.bool() {
            true => OpsProvider::Uprobes,
            false => OpsProvider::Sidecar,
        };
        let settings = Settings {
            duration: random
                .bool()
                .then(|| Duration::from_millis(random.u64(1..4_000))),
            baseline: random.bool().then(|| Duration::from_secs(random.u64(..2))),
            windows: windows.get(pace),
            budget: (pace == 2).then_some(&budget),
            was_running: random.bool(),
            provider,
            has_probes,
            needs_sidecar: random.bool(),
        };
        let faults: Vec<_> = (0..random.usize(..6))
            .map(|_| {
                let from_ns = random.i64(-2 * SECOND..5 * SECOND);
                let length_ns = random.choice([30 * MS, SECOND, 900 * SECOND]).unwrap();
                (from_ns..from_ns + length_ns, random.choice(FAULTS).unwrap())
            })
            .collect();
        let interrupt_ns = random.i64(0..8 * SECOND);
        println!("seed {seed}");
        let run = run(settings, Job::any(random), |time_ns, seen| {
            seen.is_interrupted = time_ns >= interrupt_ns;
            let present = faults.iter().filter(|it| it.0.contains(&time_ns));
            present.for_each(|it| it.1(seen));
        });
        endings.push(check_order(&run, provider, has_probes));

        let left_ns = run.time_of(|it| matches!(it, Action::End(_) | Action::Leave));
        assert!(left_ns.unwrap() <= interrupt_ns + 10 * MS);
        let waits = 2 * TIMING_LIMIT + CUPTI_PAUSE_LIMIT + CUPTI_LEAVE_LIMIT;
        assert!(between(left_ns.unwrap(), run.actions.last().unwrap().0) < waits);
    }
    use Ending::*;
    for ending in [
        Recorded,
        Abandoned,
        InterruptedEarly,
        NothingToRecord,
        NothingRecorded,
    ] {
        assert!(endings.contains(&ending), "no run was {ending:?}");
    }
}

#[test]
fn a_duration_is_of_whole_data_and_each_source_is_timed_alone() {
    for seed in 0..100 {
        let random = &mut Rng::with_seed(seed);
        let (job, duration_ns) = (Job::any(random), random.i64(SECOND..3 * SECOND));
        let settings = Settings {
            duration: Some(between(0, duration_ns)),
            was_running: seed % 2 == 0,
            ..settings()
        };
        let run = run(settings, job, |_, _| {});
        let on_ns = run.time_of(|it| *it == Action::Switch(Mode::ALL)).unwrap();
        assert_eq!(between(0, on_ns) >= TIMING, seed % 2 == 0);
        let whole_ns = run.recorded().end - (on_ns + job.cupti_ns.max(50 * MS));
        assert!((whole_ns - duration_ns).abs() <= 60 * MS, "{seed}");

        let share = |ns: u64| ns as f64 / job.step_ns as f64;
        let rows = run.controller.inflation(true, true);
        for (part, truth) in [
            ("cupti", share(4_000 * job.launches)),
            ("probes", share(250 * job.ops)),
        ] {
            let row = rows.iter().find(|it| it.part == part).unwrap();
            assert!((row.share.unwrap() - truth).abs() < 0.002, "{seed}: {part}");
        }
    }
}

#[test]
fn a_baseline_of_zero_times_nothing() {
    let settings = Settings {
        duration: Some(Duration::from_secs(1)),
        baseline: Some(Duration::ZERO),
        ..settings()
    };
    let run = run(settings, Job::any(&mut Rng::with_seed(0)), |_, _| {});
    assert!(run.time_of(|it| matches!(it, Action::Switch(_))) < Some(30 * MS));
    assert_eq!(
        run.time_of(|it| *it == Action::Leave),
        Some(run.recorded().end)
    );
}

#[test]
fn every_wanted_step_is_probed_whole_and_the_last_ends_the_capture() {
    for seed in 0..100 {
        let random = &mut Rng::with_seed(seed);
        let (job, first) = (Job::any(random), random.u32(..300));
        let second = first + random.u32(4..2_000);
        let windows = parse_steps(&format!("{first}-{},{second}", first + 2)).unwrap();
        let Windows::Steps(wanted) = &windows else {
            unreachable!()
        };
        let settings = Settings {
            windows: Some(&windows),
            ..settings()
        };
        let run = run(settings, job, |_, _| {});
        assert_eq!(run.controller.complaints(), [""; 0], "{seed}");
        for step in &run.steps {
            assert!(step.probed || !wanted.contains(step.step), "{seed}");
            let ahead = wanted.next_from(step.step.saturating_sub(1)).unwrap_or(0);
            let wait_ns = i64::from(ahead.saturating_sub(step.step + 3)) * job.step_ns;
            assert!(
                !step.probed || step.step < 3 || wait_ns < 600 * MS,
                "{seed}"
            );
        }
        let last = run.steps[second as usize];
        let late_ns = run.recorded().end - (last.start_ns + last.dur_ns - EPOCH_NS);
        assert!((0..=10 * MS).contains(&late_ns), "{seed}");
    }
}

#[test]
fn a_window_that_is_never_reached_is_explained_and_has_nothing_on() {
    for windows in [
        parse_steps("100000-100001"),
        parse_durations("600-700s, 20m - 21m"),
    ] {
        let settings = Settings {
            windows: windows.as_ref().ok(),
            ..settings()
        };
        let interrupt =
            |time_ns, seen: &mut Observations| seen.is_interrupted = time_ns > 5 * SECOND;
        let run = run(settings, Job::any(&mut Rng::with_seed(0)), interrupt);
        assert!(run.controller.complaints()[0].contains("never reached"));
        assert!(run.steps[2..].iter().all(|it| !it.probed));
    }
}

#[test]
fn a_budget_holds_and_says_when_the_device_is_sampled() {
    let mut sampled = 0;
    for seed in 0..12 {
        let random = &mut Rng::with_seed(seed);
        let (cupti_ns, share) = (50 * MS, 0.005 * f64::from(random.u8(1..8)));
        let (job, budget) = (
            Job {
                cupti_ns,
                ..Job::any(random)
            },
            Budget::new(share),
        );
        let settings = Settings {
            duration: Some(Duration::from_secs(300)),
            budget: Some(&budget),
            ..settings()
        };
        let run = run(settings, job, |_, _| {});
        let total_ns: i64 = run.steps.iter().map(|it| it.dur_ns).sum();
        let inflation = total_ns as f64 / (run.steps.len() as i64 * job.step_ns) as f64 - 1.0;
        assert!(inflation < share, "{seed}: {inflation} of {share}");
        assert!(run.steps[1_000..].iter().any(|it| it.probed), "{seed}");

        let rests = run.time_of(|it| *it == Action::Switch(Mode::OFF)) < Some(run.recorded().end);
        assert_eq!(run.has_warned("sampled too"), rests, "{seed}");
        sampled += u32::from(rests);
    }
    assert!((1..12).contains(&sampled));
}

#[test]
fn what_is_not_waited_for_is_warned_of() {
    type Fault = fn(&mut Observations);
    let faults: [(Fault, _); 4] = [
        (
            |it| it.is_starting = it.actual != Some(Mode::OFF),
            "not started after a minute",
        ),
        (
            |it| it.is_cupti_joining = true,
            "ended while CUPTI was starting",
        ),
        (
            |it| (it.is_stopped, it.is_sidecar_gone) = (true, false),
            "continue it",
        ),
        (|it| it.is_sidecar_gone = false, "did not hand over"),
    ];
    for (fault, cause) in faults {
        let settings = Settings {
            duration: Some(Duration::from_secs(1)),
            ..settings()
        };
        let run = run(settings, Job::any(&mut Rng::with_seed(0)), |_, seen| {
            fault(seen)
        });
        for (_, words) in faults {
            assert_eq!(run.has_warned(words), words == cause, "{cause}: {words}");
        }
    }
}
