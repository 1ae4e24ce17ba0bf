//! Seeded jobs, with records shuffled, withheld, dropped and skewed, against what really happened.

use std::collections::HashMap;

use tracer_store::event::{DeviceEvent, HostEvent};
use tracer_store::losses::Loss;

use crate::capture::{Capture, SECOND};
use crate::job::{Job, Launch, Settings};

const STEPS: usize = 40;

struct Outcome {
    capture: Capture,
    launches: Vec<Launch>,
    losses: HashMap<Loss, u64>,
}

impl Outcome {
    fn of(settings: Settings) -> Self {
        let mut capture = Capture::new();
        let mut job = Job::new(settings, &mut capture.names);
        let mut deliveries: Vec<_> = (0..STEPS).map(|_| job.step()).collect();
        deliveries.push(job.flush());
        let (mut launches, mut ops) = (Vec::new(), 0);
        for delivery in &mut deliveries {
            // Threads interleave freely before the watermark.
            delivery.host.sort_by_key(|event| match event {
                HostEvent::Open { tid, .. }
                | HostEvent::Close { tid, .. }
                | HostEvent::Call { tid, .. } => *tid,
            });
            capture.feed(delivery);
            ops += delivery
                .host
                .iter()
                .filter(|event| matches!(event, HostEvent::Open { .. }))
                .count();
            launches.append(&mut delivery.launches);
        }
        // So that the last kernels do not run after the window.
        capture.wait(SECOND);
        let losses = capture.finish().into_iter().collect();
        assert_eq!(capture.rows.ops.len(), ops);
        assert_eq!(capture.rows.steps.len(), STEPS - 1);
        Self {
            capture,
            launches,
            losses,
        }
    }

    fn count(&self, is_counted: impl Fn(&Launch) -> bool) -> u64 {
        self.launches
            .iter()
            .filter(|launch| is_counted(launch))
            .count() as u64
    }

    fn lost(&self, loss: Loss) -> u64 {
        self.losses.get(&loss).copied().unwrap_or(0)
    }

    /// Checks the op and the step of each kernel whose call has an API record.
    fn assert_attributed(&self, seed: u64) {
        let kernels = self.capture.rows.kernels.iter();
        let found: HashMap<_, _> = kernels
            .map(|row| (row.kernel.execution.correlation_id, row.attribution))
            .collect();
        let is_wrong = |launch: &Launch| {
            launch.has_record && {
                let found = found[&launch.correlation_id];
                let op_start_ns = found.op.map(|op| self.capture.op_row(op).start_ns);
                (op_start_ns, found.step) != (Some(launch.op_start_ns), launch.step.checked_sub(1))
            }
        };
        assert_eq!(
            self.count(|launch| launch.has_hit && is_wrong(launch)),
            0,
            "seed {seed}"
        );
        // Without a hit there is only time to go by, and the skew is known to 2 µs or so.
        let unprobed = self.count(|launch| !launch.has_hit);
        assert!(self.count(is_wrong) <= unprobed / 100, "seed {seed}");
    }
}

/// Calls a few microseconds apart, which is less than the clocks may disagree by.
fn settings(seed: u64) -> Settings {
    let mut rng = fastrand::Rng::with_seed(seed);
    Settings {
        seed,
        forward_ops: 100,
        gap_ns: [500, 2000, 50_000, 500_000][rng.usize(..4)],
        skew_ns: rng.i64(-8000..8000),
        withheld_ns: 10 * SECOND,
        ..Settings::default()
    }
}

#[test]
fn with_nothing_dropped_every_kernel_is_right_and_nothing_is_lost() {
    for seed in 0..40 {
        let outcome = Outcome::of(settings(seed));
        let rows = &outcome.capture.rows;
        assert_eq!(outcome.losses, HashMap::new(), "seed {seed}");
        outcome.assert_attributed(seed);
        assert_eq!(
            [rows.calls.len(), rows.kernels.len()],
            [outcome.launches.len(); 2]
        );
    }
}

#[test]
fn calls_without_a_hit_find_their_op_by_time() {
    for seed in 0..40 {
        let outcome = Outcome::of(Settings {
            lost_hits: 0.02,
            ..settings(seed)
        });
        assert_eq!(outcome.losses, HashMap::new(), "seed {seed}");
        outcome.assert_attributed(seed);
        assert_eq!(outcome.capture.rows.calls.len(), outcome.launches.len());
    }
}

#[test]
fn each_dropped_record_is_counted_and_harms_no_other_call() {
    for seed in 0..40 {
        let outcome = Outcome::of(Settings {
            lost_records: 0.02,
            ..settings(seed)
        });
        let rows = &outcome.capture.rows;
        let dropped = outcome.count(|launch| !launch.has_record);
        assert_eq!(outcome.lost(Loss::LaunchUnreported), dropped, "seed {seed}");
        assert_eq!(
            outcome.lost(Loss::KernelWithoutCall),
            dropped,
            "seed {seed}"
        );
        outcome.assert_attributed(seed);
        assert_eq!(
            [rows.calls.len(), rows.kernels.len()],
            [outcome.launches.len(); 2]
        );
    }
}

#[test]
fn with_drops_on_both_sides_every_hit_and_record_is_in_one_row() {
    for seed in 0..40 {
        let outcome = Outcome::of(Settings {
            lost_hits: 0.02,
            lost_records: 0.02,
            ..settings(seed)
        });
        let calls = &outcome.capture.rows.calls;
        let recorded = calls
            .iter()
            .filter(|call| call.correlation_id.is_some())
            .count() as u64;
        assert_eq!(
            recorded,
            outcome.count(|launch| launch.has_record),
            "seed {seed}"
        );
        let unreported = outcome.lost(Loss::LaunchUnreported);
        assert_eq!(recorded + unreported, calls.len() as u64, "seed {seed}");
        outcome.assert_attributed(seed);
        // Within one op, a call without its record and the next without its hit look like one.
        let merged = outcome.launches.windows(2).filter(|two| {
            !two[0].has_record && !two[1].has_hit && two[0].op_start_ns == two[1].op_start_ns
        });
        let dropped = outcome.count(|launch| launch.has_hit && !launch.has_record);
        let expected = dropped - merged.count() as u64..=dropped;
        assert!(expected.contains(&unreported), "seed {seed}");
    }
}

#[test]
fn garbage_in_records_stops_nothing() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut capture = Capture::new();
    let mut job = Job::new(
        Settings {
            gap_ns: 500_000,
            ..settings(1)
        },
        &mut capture.names,
    );
    for _ in 0..400 {
        let mut delivery = job.step();
        for event in &mut delivery.device {
            let (id, start_ns, end_ns) = match event {
                DeviceEvent::Api(call) => (
                    &mut call.correlation_id,
                    &mut call.start_ns,
                    &mut call.end_ns,
                ),
                DeviceEvent::Kernel(kernel) => {
                    let run = &mut kernel.execution;
                    (&mut run.correlation_id, &mut run.start_ns, &mut run.end_ns)
                }
                _ => continue,
            };
            match rng.u32(..1000) {
                0 => *id = id.wrapping_add(rng.u32(..1 << 20)),
                1 => *start_ns = rng.i64(..),
                2 => *end_ns = rng.i64(..),
                _ => {}
            }
        }
        capture.feed(&delivery);
    }
    assert!(!capture.rows.kernels.is_empty(), "rows flow before the end");
    capture.feed(&job.flush());
    assert!(
        capture
            .finish()
            .iter()
            .any(|&(loss, _)| loss == Loss::InvalidDeviceTime)
    );
    let kernels = &capture.rows.kernels;
    let attributed = kernels
        .iter()
        .filter(|row| row.attribution.op.is_some())
        .count();
    assert!(
        attributed * 100 >= kernels.len() * 99,
        "{attributed} of {}",
        kernels.len()
    );
}
