//! Rows that get their rank and their step numbers after they were stored.

use std::fs;
use std::path::Path;

use tracer_join::{Recorder, Selection};
use tracer_store::collectives::{Call, Course, Operation};
use tracer_store::event::Tid;
use tracer_store::writer::{Attempt, Place};
use tracer_store::{Folder, Source, Table};

use crate::files::{begun, lines, process};
use crate::job::{Job, MS, START_NS, Settings};

const STEPS: u32 = 400;

fn place(rank: i32, number: u32) -> Option<Place> {
    let (first_step, tag) = (1000 * i64::from(number), "tag".into());
    let attempt = Attempt {
        number,
        first_step,
        tag,
        ..Attempt::default()
    };
    Some(Place { rank, attempt })
}

/// Every table of rank 0. `before` is called before the window opens with `None`, and before each step.
fn record(trace: &Path, before: impl Fn(&mut Recorder, Option<u32>)) -> Vec<Vec<String>> {
    let folder = Folder::open(trace).unwrap().into();
    let mut recorder = Recorder::aside(folder, process(0), "tag".into()).unwrap();
    before(&mut recorder, None);
    Source::ALL
        .into_iter()
        .for_each(|it| recorder.source_live(it, START_NS));
    recorder.begin(START_NS);
    let settings = Settings {
        forward_ops: 10,
        gap_ns: MS / 2,
        ..Settings::default()
    };
    let mut job = Job::new(settings, recorder.names());
    for step in 0..STEPS {
        before(&mut recorder, Some(step));
        job.step().record(&mut recorder).unwrap();
    }
    job.flush()
        .device
        .into_iter()
        .for_each(|it| recorder.device(it));
    recorder.finish().unwrap();
    let sorted = |table| {
        let mut rows = lines(trace, table);
        rows.sort();
        rows
    };
    Table::ALL.map(sorted).into()
}

#[test]
fn rows_that_are_moved_and_shifted_are_as_if_they_had_been_right_at_once() {
    for shift in [-2, 5] {
        let [first, second] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let direct = record(first.path(), |recorder, step| {
            if step.is_none() {
                recorder.move_to(place(0, 0)).unwrap();
                recorder.shift_steps(shift).unwrap();
            }
        });
        let moved = record(second.path(), |recorder, step| match step {
            Some(20) => recorder.move_to(place(3, 1)).unwrap(),
            Some(200) => recorder.move_to(None).unwrap(),
            Some(250) => recorder.move_to(place(0, 0)).unwrap(),
            Some(380) => recorder.shift_steps(shift).unwrap(),
            _ => {}
        });
        assert!(direct.iter().map(Vec::len).sum::<usize>() > 10_000);
        assert!(moved == direct);
        assert!(!second.path().join("ops/rank=3").exists());
        assert_eq!(
            fs::read_dir(second.path().join(".aside")).unwrap().count(),
            0
        );
    }
}

#[test]
fn a_selection_waits_for_the_shift() {
    let scratch = tempfile::tempdir().unwrap();
    record(scratch.path(), |recorder, step| match step {
        None => {
            recorder.move_to(place(0, 0)).unwrap();
            recorder.select(Selection::Steps(Box::new(|step| step == 4)));
            recorder.await_shift();
        }
        Some(100) => recorder.shift_steps(-1).unwrap(),
        Some(_) => {}
    });
    let steps = lines(scratch.path(), Table::Steps);
    let probed: Vec<_> = steps.iter().filter(|it| it.contains("true")).collect();
    assert!(
        matches!(probed[..], [only] if only.starts_with("4|")),
        "{probed:?}"
    );
}

#[test]
fn only_a_call_that_awaits_a_kernel_stays_open() {
    let (mut recorder, trace, _scratch) = begun();
    let mut call = |ms, operation: Operation, course| {
        let (tid, start_ns, detail) = (Tid(1), START_NS + ms * MS, operation.into());
        recorder.collective(Call {
            tid,
            start_ns,
            detail,
            course,
        });
    };
    let no_kernel = |batch, ran| Course::NoKernel {
        batches: (batch, batch),
        ran,
    };
    call(1, Operation::Broadcast, Course::Enqueued { batch: 1 });
    call(2, Operation::Unknown, no_kernel(1, false));
    call(3, Operation::AllGather, Course::Enqueued { batch: 2 });
    call(4, Operation::Unknown, no_kernel(2, true));
    call(5, Operation::AllReduce, Course::Enqueued { batch: 3 });
    // The job's own group tells of the same one.
    call(6, Operation::AllReduce, Course::Stuck);
    recorder.end(START_NS + 3000 * MS);
    recorder.finish().unwrap();
    let rows = lines(&trace, Table::Collectives);
    let has = |row: &String, words: [&str; 2]| words.iter().all(|it| row.contains(it));
    assert!(
        matches!(&rows[..], [one, two] if has(one, ["all_gather", "lost"]) && has(two, ["all_reduce", "open"])),
        "{rows:?}"
    );
}
