//! Captures that keep only some steps, and whose probes come and go.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use tempfile::TempDir;
use tracer_join::{Recorder, Selection};
use tracer_store::event::*;
use tracer_store::{InflationRow, Progress, Source, Table};

use crate::files::{lines, process};
use crate::job::{Delivery, Job, MS, START_NS, Settings};

const OP_STEP: usize = 6;
const KERNEL_STEP: usize = 10;

/// The made-up job, with a step probe that is always on. Its step 0 is the job's second.
struct Run {
    recorder: Recorder,
    job: Job,
    now_ns: i64,
    /// The probes that are on.
    live: Vec<Source>,
    scratch: TempDir,
}

struct Trace {
    path: PathBuf,
    progress: Progress,
    _scratch: TempDir,
}

impl Run {
    fn new(prepare: impl FnOnce(&mut Recorder)) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let mut recorder = crate::job::recorder(&scratch.path().join("t"), process(0)).unwrap();
        recorder.steps_from_spans(false);
        prepare(&mut recorder);
        recorder.begin(START_NS);
        let settings = Settings {
            forward_ops: 20,
            gap_ns: MS,
            ..Settings::default()
        };
        let job = Job::new(settings, recorder.names());
        Self {
            recorder,
            job,
            now_ns: START_NS,
            live: Vec::new(),
            scratch,
        }
    }

    fn step(&mut self, live: &[Source], change: impl FnOnce(&mut Delivery)) {
        for source in Source::ALL {
            match (self.live.contains(&source), live.contains(&source)) {
                // Just before the boundary that the job has reached.
                (false, true) => self.recorder.source_live(source, self.now_ns - 1),
                (true, false) => self.recorder.source_ended(source, self.now_ns),
                _ => {}
            }
        }
        self.live = live.to_vec();
        let mut delivery = self.job.step();
        change(&mut delivery);
        self.feed(delivery);
    }

    fn feed(&mut self, delivery: Delivery) {
        for event in delivery.host {
            self.recorder.step_event(event);
            if self.live.contains(&Source::Ops) {
                self.recorder.host(event);
            }
        }
        for event in delivery.device {
            self.recorder.device(event);
        }
        self.now_ns = delivery.watermark_ns;
        self.recorder.advance(self.now_ns).unwrap();
    }

    fn finish(mut self, change: impl FnOnce(&mut Delivery)) -> Trace {
        let mut last = self.job.flush();
        change(&mut last);
        self.feed(last);
        self.recorder.end(self.now_ns);
        Trace {
            path: self.scratch.path().join("t"),
            progress: self.recorder.finish().unwrap(),
            _scratch: self.scratch,
        }
    }
}

impl Trace {
    fn rows(&self, table: Table) -> Vec<Vec<String>> {
        let cells = |line: String| line.split('|').map(str::to_owned).collect();
        lines(&self.path, table).into_iter().map(cells).collect()
    }

    fn distinct(&self, table: Table, column: usize) -> BTreeSet<String> {
        self.rows(table)
            .into_iter()
            .map(|row| row[column].clone())
            .collect()
    }

    fn probed(&self) -> BTreeSet<String> {
        let steps = self.rows(Table::Steps).into_iter();
        steps
            .filter(|row| row[3] == "true")
            .map(|row| row[0].clone())
            .collect()
    }

    fn step_start(&self, step: usize) -> i64 {
        self.rows(Table::Steps)[step][1].parse().unwrap()
    }

    fn intervals(&self, source: &str) -> Vec<(i64, i64)> {
        let rows = self
            .rows(Table::Sources)
            .into_iter()
            .filter(|row| row[0] == source);
        rows.map(|row| (row[1].parse().unwrap(), row[2].parse().unwrap()))
            .collect()
    }

    fn assert_sound(&self) {
        assert_eq!(lines(&self.path, Table::Losses), [""; 0]);
        for (table, column, target) in [
            (Table::Ops, 1, Table::Ops),
            (Table::RuntimeCalls, 1, Table::Ops),
            (Table::Kernels, 1, Table::RuntimeCalls),
            (Table::Kernels, 2, Table::Ops),
        ] {
            let mut ids = self.distinct(target, 0);
            ids.insert("NULL".to_owned());
            assert!(self.distinct(table, column).is_subset(&ids), "{table:?}");
        }
    }
}

fn texts(numbers: &[u32]) -> BTreeSet<String> {
    numbers.iter().map(u32::to_string).collect()
}

fn sources(is_probed: bool) -> &'static [Source] {
    if is_probed {
        &Source::ALL
    } else {
        &[Source::Cupti]
    }
}

#[test]
fn only_the_selected_steps_have_rows() {
    let wanted = [3, 4, 9];
    let selection = Selection::Steps(Box::new(move |step| wanted.contains(&step)));
    let mut run = Run::new(|recorder| recorder.select(selection));
    for turn in 0..15 {
        run.step(sources(matches!(turn, 3..=6 | 9..=11)), |_| ());
    }
    let trace = run.finish(|_| ());
    trace.assert_sound();
    assert_eq!(trace.progress.steps, 14);
    assert_eq!(trace.probed(), texts(&wanted));
    assert_eq!(trace.distinct(Table::Ops, OP_STEP), texts(&wanted));
    assert_eq!(trace.distinct(Table::Kernels, KERNEL_STEP), texts(&wanted));
    assert_eq!(trace.progress.kernels, trace.progress.calls);
    let [a, b, c, d] = [3, 5, 9, 10].map(|step| trace.step_start(step));
    assert_eq!(trace.intervals("ops"), [(a, b), (c, d)]);
    assert_eq!(trace.intervals("cupti").len(), 2);
}

#[test]
fn durations_count_from_step_0() {
    let ranges = vec![400 * MS..500 * MS, 0..50 * MS];
    let mut run = Run::new(|recorder| recorder.select(Selection::Durations(ranges)));
    (0..12).for_each(|_| run.step(&Source::ALL, |_| ()));
    let trace = run.finish(|_| ());
    trace.assert_sound();
    let zero = trace.step_start(0);
    let windows = [(zero, zero + 50 * MS), (zero + 400 * MS, zero + 500 * MS)];
    assert_eq!(trace.intervals("ops"), windows);
    let starts = trace.distinct(Table::Ops, 7);
    let window = |start: &String| {
        windows
            .iter()
            .position(|&(a, b)| (a..b).contains(&start.parse().unwrap()))
    };
    assert!(
        starts
            .iter()
            .map(window)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .eq([Some(0), Some(1)])
    );
}

#[test]
fn without_steps_durations_count_from_the_captures_start() {
    let mut run = Run::new(|recorder| {
        recorder.step_on("never");
        recorder.select(Selection::Durations(vec![
            100 * MS..200 * MS,
            300 * MS..310 * MS,
        ]));
    });
    (0..6).for_each(|_| run.step(&Source::ALL, |_| ()));
    let trace = run.finish(|_| ());
    trace.assert_sound();
    assert_eq!(
        trace.intervals("ops"),
        [(100 * MS, 200 * MS), (300 * MS, 310 * MS)]
    );
    assert!(trace.progress.ops > 0 && trace.progress.steps == 0);
}

#[test]
fn unprobed_steps_take_the_names_of_a_probed_one_unless_they_differ() {
    let mut run = Run::new(|recorder| recorder.select(Selection::WholeSteps));
    // One kernel of step 30 has another grid, and the last of step 40 never comes.
    let (mut odd, mut missing) = (None, None);
    let spoil = |delivery: &mut Delivery, odd, missing| {
        delivery.device.retain_mut(|event| {
            let DeviceEvent::Kernel(kernel) = event else {
                return true;
            };
            let id = Some(kernel.execution.correlation_id);
            kernel.grid[2] += u32::from(id == odd);
            id != missing
        });
    };
    for turn in 0..150 {
        run.step(sources(matches!(turn, 6 | 101)), |delivery| {
            let last = delivery.launches.last().map(|launch| launch.correlation_id);
            match turn {
                31 => odd = last,
                41 => missing = last,
                _ => {}
            }
            spoil(delivery, odd, missing);
        });
    }
    let trace = run.finish(|delivery| spoil(delivery, odd, missing));
    trace.assert_sound();
    assert_eq!(trace.probed(), texts(&[5, 100]));
    assert_eq!(trace.distinct(Table::Ops, OP_STEP), texts(&[5, 100]));

    let kernels = trace.rows(Table::Kernels);
    let of = |step: u32, column: usize| -> Vec<&str> {
        let rows = kernels
            .iter()
            .filter(|row| row[KERNEL_STEP] == step.to_string());
        rows.map(|row| &*row[column]).collect()
    };
    let model = of(5, 21);
    assert!(model.len() > 20 && model.iter().all(|name| name.starts_with("aten::")));
    for step in 0..149 {
        let (inferred, origin) = match step {
            30 | 40 => ("NULL", "none"),
            5 | 100 => ("false", "op"),
            _ => ("true", "op"),
        };
        assert_eq!(
            BTreeSet::from_iter(of(step, 22)),
            [inferred].into(),
            "{step}"
        );
        assert_eq!(BTreeSet::from_iter(of(step, 3)), [origin].into(), "{step}");
        assert_eq!(of(step, 21) == model, inferred != "NULL");
    }
}

#[test]
fn a_probed_step_keeps_no_kernels_that_stray_outside_cuptis_interval() {
    let mut run = Run::new(|recorder| recorder.select(Selection::WholeSteps));
    for turn in 0..14 {
        let is_on = |it: &Source| *it != Source::Cupti || !(5..10).contains(&turn);
        run.step(
            &Vec::from_iter(Source::ALL.into_iter().filter(is_on)),
            |_| (),
        );
    }
    let trace = run.finish(|_| ());
    trace.assert_sound();
    let (outside, inside) = (texts(&[4, 5, 6, 7, 8]), texts(&[1, 2, 10, 11]));
    let with_kernels = trace.distinct(Table::Kernels, KERNEL_STEP);
    assert!(with_kernels.is_disjoint(&outside), "{with_kernels:?}");
    assert!(with_kernels.is_superset(&inside) && trace.probed().is_superset(&outside));
}

#[test]
fn probed_steps_that_disagree_name_nothing() {
    let mut run = Run::new(|recorder| recorder.select(Selection::WholeSteps));
    let other = run.recorder.names().intern("aten::other");
    for turn in 0..10 {
        run.step(sources(matches!(turn, 3 | 6)), |delivery| {
            for event in delivery.host.iter_mut().filter(|_| turn == 6) {
                if let HostEvent::Open {
                    kind: SpanKind::Op,
                    name,
                    ..
                } = event
                {
                    *name = other;
                }
            }
        });
    }
    let inferred = run.finish(|_| ()).distinct(Table::Kernels, 22);
    assert!(inferred.iter().eq(["NULL", "false"]));
}

#[test]
fn keep_drops_the_oldest_parts_and_says_so() {
    for (seconds, max_bytes) in [(5, u64::MAX), (3600, 100_000)] {
        let mut run = Run::new(|recorder| recorder.keep(Duration::from_secs(seconds), max_bytes));
        (0..300).for_each(|_| run.step(&Source::ALL, |_| ()));
        assert!(run.recorder.progress().pending_bytes > 0);
        let trace = run.finish(|_| ());
        let folders =
            Table::ALL.map(|table| trace.path.join(table.name()).join("rank=0").read_dir());
        let files = folders.into_iter().flatten().flatten();
        let bytes: u64 = files
            .map(|file| file.unwrap().metadata().unwrap().len())
            .sum();
        assert!(bytes == trace.progress.bytes && bytes <= max_bytes);

        let (start, end) = trace.intervals("ops")[0];
        assert!(start > 10_000 * MS && end - start > 1000 * MS);
        assert_eq!(trace.rows(Table::Processes)[0][3], format!("+{start}"));
        assert!(trace.rows(Table::Sources)[0][3].contains("--keep"));
        let steps = trace.rows(Table::Steps);
        let whole = steps
            .iter()
            .filter(|row| row[1].parse::<i64>().unwrap() >= start);
        let ops = trace.rows(Table::Ops);
        let counts = whole.map(|step| ops.iter().filter(|op| op[OP_STEP] == step[0]).count());
        assert_eq!(counts.collect::<BTreeSet<_>>().len(), 1);
    }
}

#[test]
fn inflation_is_stored() {
    let mut run = Run::new(|_| ());
    run.recorder.inflation(vec![InflationRow {
        part: "total",
        steps: 9,
        step_ns: Some(105),
        share: Some(0.05),
        interval: Some((0.01, 0.09)),
        note: None,
    }]);
    let trace = run.finish(|_| ());
    assert_eq!(
        lines(&trace.path, Table::Inflation),
        ["total|9|105|0.05|0.01|0.09|NULL"]
    );
}
