//! The trace on disk, as a reader finds it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use arrow::array::RecordBatch;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use tempfile::TempDir;
use tracer_join::Recorder;
use tracer_store::event::*;
use tracer_store::losses::Loss;
use tracer_store::{Error, Manifest, Process, Source, Table};

use crate::capture::{SECOND, execution, kernel};
use crate::job::{Job, START_NS, Settings};

pub fn process(rank: i32) -> Process {
    Process {
        rank,
        pid: 41,
        host: "node".into(),
        command: "python train.py".into(),
        tool: "systrace",
        level: "standard",
    }
}

/// A recorder of rank 0 whose window is open and whose sources are live, and its trace.
pub fn begun() -> (Recorder, PathBuf, TempDir) {
    let scratch = tempfile::tempdir().unwrap();
    let trace = scratch.path().join("trace");
    let mut recorder = crate::job::recorder(&trace, process(0)).unwrap();
    for source in Source::ALL {
        recorder.source_live(source, START_NS);
    }
    recorder.begin(START_NS);
    (recorder, trace, scratch)
}

/// Reads every file in the table's folder, each of which must have the table's schema.
fn batches(trace: &Path, table: Table) -> Vec<RecordBatch> {
    let folder = fs::read_dir(trace.join(table.name()).join("rank=0"));
    let mut paths: Vec<_> = folder
        .into_iter()
        .flatten()
        .map(|entry| entry.unwrap().path())
        .collect();
    paths.sort();
    let readers = paths.into_iter().map(|path| {
        let builder = ParquetRecordBatchReaderBuilder::try_new(File::open(path).unwrap()).unwrap();
        assert_eq!(builder.schema(), &table.schema());
        builder.build().unwrap()
    });
    readers.flatten().map(Result::unwrap).collect()
}

fn count(trace: &Path, table: Table) -> u64 {
    batches(trace, table)
        .iter()
        .map(|batch| batch.num_rows() as u64)
        .sum()
}

/// The table's rows as text, with times counted from the window's start.
pub fn lines(trace: &Path, table: Table) -> Vec<String> {
    let options = FormatOptions::new().with_null("NULL");
    let mut lines = Vec::new();
    for batch in batches(trace, table) {
        for row in 0..batch.num_rows() {
            let cells = batch.columns().iter().map(|column| {
                let text = ArrayFormatter::try_new(column, &options)
                    .unwrap()
                    .value(row)
                    .to_string();
                match text.parse::<i64>() {
                    Ok(time_ns) if time_ns >= START_NS => format!("+{}", time_ns - START_NS),
                    _ => text,
                }
            });
            lines.push(cells.collect::<Vec<_>>().join("|"));
        }
    }
    lines
}

#[test]
fn every_value_lands_in_its_column() {
    let (mut recorder, trace, _scratch) = begun();
    let [op, launch, mangled] =
        ["a \"b\"\n", "cudaGraphLaunch", "_Z1kv"].map(|name| recorder.names().intern(name));
    let (tid, token, kind) = (Tid(42), SpanToken(1), SpanKind::Op);
    recorder.host(HostEvent::Open {
        tid,
        time_ns: START_NS + 10,
        token,
        kind,
        name: op,
    });
    recorder.host(HostEvent::Close {
        tid,
        time_ns: START_NS + 90,
        token,
        ending: Ending::Unwound,
    });
    let call = ApiCall {
        tid,
        correlation_id: u32::MAX,
        start_ns: START_NS + 20,
        end_ns: START_NS + 50,
        class: CallClass::GraphLaunch,
        is_driver: false,
        name: launch,
    };
    recorder.device(DeviceEvent::Api(call));
    recorder.device(DeviceEvent::Kernel(kernel(mangled, execution(&call))));
    recorder.device(DeviceEvent::Copy(Transfer {
        execution: Execution {
            graph_id: 9,
            ..execution(&call)
        },
        kind: TransferKind::DeviceToHost,
        bytes: 64,
        pageable: Some(true),
    }));
    for _ in 0..2 {
        recorder.device(DeviceEvent::Device(Device {
            id: 3,
            name: "GPU".into(),
            memory_bytes: 80,
            multiprocessors: 132,
            compute_capability: (9, 0),
        }));
    }
    recorder.lost(Loss::StubsFull, 5);
    recorder.lost(Loss::SpanEnd, 0);
    recorder.source_note(Source::Ops, "fewer ops");
    recorder.source_ended(Source::Cupti, START_NS + 95);
    recorder.end(START_NS + 100);
    assert_eq!(recorder.finish().unwrap().lost, 5);

    let table = |table| lines(&trace, table);
    assert_eq!(
        table(Table::Ops),
        ["1|NULL|op|a \"b\"\n|41|42|NULL|+10|80|unwound|NULL|NULL|NULL|NULL|NULL|NULL|NULL"]
    );
    assert_eq!(
        table(Table::RuntimeCalls),
        ["17179869185|1|cudaGraphLaunch|graph_launch|4294967295|41|42|NULL|+20|30"]
    );
    assert_eq!(
        table(Table::Kernels),
        [
            "34359738369|17179869185|1|graph|k()|4294967295|41|0|7|NULL|NULL|+50|900|1|2|3|4|5|6|32|1024|a \"b\"\n|false|NULL|NULL"
        ]
    );
    assert_eq!(
        table(Table::Copies),
        ["51539607553|17179869185|1|graph|DtoH|4294967295|41|0|7|9|NULL|+50|900|64|true|NULL|NULL"]
    );
    assert_eq!(
        table(Table::Processes),
        ["41|node|python train.py|+0|+100|systrace|standard|NULL|NULL|NULL|NULL|NULL|NULL"]
    );
    assert_eq!(table(Table::Devices), ["3|GPU|80|132|9.0"]);
    assert_eq!(
        table(Table::Sources),
        [
            "ops|+0|+100|fewer ops|NULL",
            "cuda_calls|+0|+100|NULL|NULL",
            "cupti|+0|+95|NULL|NULL"
        ]
    );
    assert_eq!(table(Table::Losses), ["stubs|ring full|5"]);
}

#[test]
fn a_long_job_is_stored_whole_in_at_most_8_bytes_an_event() {
    let (mut recorder, trace, _scratch) = begun();
    let mut job = Job::new(Settings::default(), recorder.names());
    for _ in 0..300 {
        job.step().record(&mut recorder).unwrap();
    }
    job.flush().record(&mut recorder).unwrap();
    let progress = recorder.finish().unwrap();

    let counts = [
        Table::Ops,
        Table::RuntimeCalls,
        Table::Kernels,
        Table::Steps,
        Table::Losses,
    ];
    let counts = counts.map(|table| count(&trace, table));
    assert_eq!(
        counts,
        [progress.ops, progress.calls, progress.calls, 299, 0]
    );
    assert!(lines(&trace, Table::Steps)[0].ends_with("|true|optimizer|1|NULL|NULL"));
    let folders = Table::ALL.map(|table| fs::read_dir(trace.join(table.name()).join("rank=0")));
    let files = folders.into_iter().flatten().flatten();
    let bytes: u64 = files
        .map(|file| file.unwrap().metadata().unwrap().len())
        .sum();
    assert_eq!(bytes, progress.bytes);
    assert!(bytes <= 8 * counts.iter().sum::<u64>());
}

#[test]
fn a_killed_capture_opens_and_lacks_at_most_5_seconds() {
    let (mut recorder, trace, _scratch) = begun();
    let mut job = Job::new(
        Settings {
            gap_ns: 100_000,
            ..Settings::default()
        },
        recorder.names(),
    );
    recorder.lost(Loss::StubsFull, 1);
    let mut launches = Vec::new();
    for _ in 0..100 {
        let delivery = job.step();
        launches.extend_from_slice(&delivery.launches);
        delivery.record(&mut recorder).unwrap();
    }
    drop(recorder);

    let safe_ns = launches.last().unwrap().op_start_ns - 5 * SECOND;
    let owed = launches.partition_point(|launch| launch.op_start_ns < safe_ns) as u64;
    assert!(owed > 0 && count(&trace, Table::Kernels) >= owed);
    assert_eq!(
        lines(&trace, Table::Processes),
        ["41|node|python train.py|+0|NULL|systrace|standard|NULL|NULL|NULL|NULL|NULL|NULL"]
    );
    assert_eq!(
        [Table::Sources, Table::Losses].map(|table| count(&trace, table)),
        [3, 1]
    );
    assert!(!Manifest::read(&trace).unwrap().complete);
}

#[test]
fn a_failed_write_is_reported_and_leaves_the_rest_readable_and_incomplete() {
    let (mut recorder, trace, _scratch) = begun();
    let mut job = Job::new(
        Settings {
            gap_ns: 100_000,
            ..Settings::default()
        },
        recorder.names(),
    );
    let obstacle = trace.join("kernels");
    fs::write(&obstacle, "").unwrap();
    let error = (0..100)
        .find_map(|_| job.step().record(&mut recorder).err())
        .unwrap();
    assert!(
        error
            .to_string()
            .contains("kernels/rank=0/0-tag-000000.parquet"),
        "{error}"
    );

    fs::remove_file(obstacle).unwrap();
    assert!(matches!(recorder.finish(), Err(Error::Write { .. })));
    assert!(count(&trace, Table::Ops) > 0);
    assert!(!Manifest::read(&trace).unwrap().complete);
}

#[test]
fn nothing_is_overwritten_and_a_discarded_rank_leaves_no_rows() {
    let (mut recorder, trace, scratch) = begun();
    recorder.advance(START_NS + SECOND).unwrap();
    assert_eq!(count(&trace, Table::Processes), 1);
    let refusal = |path: &Path, rank| {
        crate::job::recorder(path, process(rank))
            .err()
            .unwrap()
            .to_string()
    };
    assert!(refusal(&trace, 0).contains("already exists; choose another"));
    assert!(refusal(&trace.join("no/such"), 0).contains("cannot create"));
    assert!(refusal(&scratch.path().join("new"), -1).contains("out of range"));
    assert!(Manifest::read(&trace).is_ok());

    recorder.discard();
    assert!(Table::ALL.into_iter().all(|it| count(&trace, it) == 0));
}
