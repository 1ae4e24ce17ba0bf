//! What the files of one folder are to each other, and which rank each gets.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::checks::{assert_has, unwrapped};
use crate::exports::content;
use crate::imported::{import, import_bytes, import_events, refusal, try_import};
use crate::inputs::{
    Scratch, With, gzip, kernel, launch, launched, process_name, rank, span, step,
};

const DAY_US: i64 = 86_400_000_000;
const EPOCH_US: i64 = 1_790_000_000_000_000;

/// What a profiler records in one go: two steps of one kernel each.
#[derive(Clone, Copy)]
struct Cycle {
    start_us: i64,
    first_step: usize,
    first_id: usize,
    pid: u32,
    rank: Option<u32>,
    world_size: u32,
}

const FIRST: Cycle = Cycle {
    start_us: 0,
    first_step: 1,
    first_id: 1,
    pid: 1,
    rank: None,
    world_size: 2,
};
const NEXT_DAY: Cycle = Cycle {
    start_us: DAY_US,
    ..FIRST
};

impl Cycle {
    fn rank(self, rank: u32) -> Self {
        Self {
            rank: Some(rank),
            ..self
        }
    }

    fn pid(self, pid: u32) -> Self {
        Self { pid, ..self }
    }

    fn events(self, pid: Value) -> Vec<Value> {
        let events = (0..2).flat_map(|place| {
            let (ts, id) = (
                EPOCH_US + self.start_us + 1000 * place as i64,
                self.first_id + place,
            );
            [
                step(self.first_step + place, ts, 1000),
                span("cpu_op", "aten::mm", ts + 1, 9).args(json!({"External id": id})),
                launch(ts + 2, 5, id),
                launched("gemm", ts + 20, 10, id),
            ]
        });
        events.map(|it| it.with(json!({"pid": pid}))).collect()
    }

    fn write(self, logs: &Scratch, name: &str) -> PathBuf {
        let told = |rank| json!({"distributedInfo": {"rank": rank, "world_size": self.world_size}});
        logs.profile_with(
            name,
            &self.events(self.pid.into()),
            self.rank.map_or(json!({}), told),
        )
    }
}

fn one_kernel(name: &str) -> [Value; 1] {
    [kernel(name, 100, 10)]
}

#[test]
fn ranks_come_from_content_then_name_then_order() {
    let logs = Scratch::new();
    logs.profile_with("rank1.json", &one_kernel("content"), rank(5));
    logs.profile("node/z-rank-0.json", &one_kernel("name"));
    logs.profile("10.json", &one_kernel("later"));
    logs.profile("9.json", &one_kernel("earlier"));
    logs.write("notes.txt", "hello");
    let trace = import(logs.path());
    let ranks = trace.pairs("SELECT name, rank FROM kernels");
    assert_eq!(
        ranks,
        json!({"content": 5, "name": 0, "earlier": 2, "later": 3})
    );
    assert_eq!(trace.value("SELECT count(DISTINCT id) FROM kernels"), 4);
    for words in ["skipped", "notes.txt", "numbered in order"] {
        trace.assert_warned(words);
    }
}

#[test]
fn named_files_take_their_ranks_from_the_folders_that_tell_them_apart() {
    let logs = Scratch::new();
    let files = ["rank10", "rank2", "x"]
        .map(|it| logs.profile(&format!("rank7/{it}/a.json"), &one_kernel(it)));
    let ranks = try_import(&files)
        .unwrap()
        .pairs("SELECT name, rank FROM kernels");
    assert_eq!(ranks, json!({"rank10": 10, "rank2": 2, "x": 0}));
}

#[test]
fn ranks_behind_links_count_once() {
    let (logs, elsewhere) = (Scratch::new(), Scratch::new());
    logs.profile("run/rank0.json", &one_kernel("gemm"));
    elsewhere.profile("rank1.json", &one_kernel("gemm"));
    symlink(elsewhere.path(), logs.path().join("node1")).unwrap();
    symlink(logs.path().join("run"), logs.path().join("latest")).unwrap();
    logs.write("manifest.json", r#"{"job": 1}"#);
    let ranks = import(logs.path()).table("SELECT rank FROM kernels ORDER BY 1");
    assert_eq!(ranks, json!([[0], [1]]));
}

#[test]
fn a_rank_that_died_before_it_wrote_is_a_loss() {
    let logs = Scratch::new();
    for name in ["rank1.json", "rank2.json"] {
        logs.profile(name, &one_kernel("gemm"));
    }
    for name in ["rank0.json.gz", "rank3.json", "rank1.log"] {
        logs.write(name, "");
    }
    let trace = import(logs.path());
    assert_eq!(trace.losses(), json!({"empty file beside it": 2}));
    trace.assert_warned("a rank may be missing");
    assert_has(
        unwrapped(&trace.printed_report().0),
        "2 empty file beside it",
    );
}

#[test]
fn a_git_lfs_pointer_among_ranks_is_named_and_counted() {
    let logs = Scratch::new();
    FIRST.write(&logs, "rank0.json");
    logs.write(
        "rank1.json.gz",
        "version https://git-lfs.github.com/spec/v1\n",
    );
    let trace = import(logs.path());
    assert_eq!(trace.losses(), json!({"Git LFS pointer beside it": 1}));
    trace.assert_warned("git lfs pull");
}

#[test]
fn two_files_of_one_rank_are_both_named() {
    let logs = Scratch::new();
    for name in ["first.json", "second.json"] {
        logs.profile_with(name, &one_kernel(name), rank(3));
    }
    let message = refusal(&[logs.path().into()]);
    for words in ["rank 3", "first.json", "second.json"] {
        assert_has(&message, words);
    }
}

#[test]
fn different_runs_are_named_and_never_averaged() {
    for (first, second) in [
        (FIRST, NEXT_DAY.pid(2)),
        (FIRST.rank(0), NEXT_DAY.rank(0).pid(2)),
        (FIRST.rank(0), NEXT_DAY.rank(1).pid(2)),
        // In a container, each run has the same pid.
        (FIRST.rank(0), NEXT_DAY.rank(0)),
        (
            FIRST.rank(0),
            Cycle {
                first_step: 8,
                ..NEXT_DAY.rank(0)
            },
        ),
        (
            FIRST.rank(0),
            Cycle {
                world_size: 4,
                ..FIRST.rank(1)
            },
        ),
    ] {
        let logs = Scratch::new();
        first.write(&logs, "monday/a.json");
        second.write(&logs, "tuesday/b.json");
        let message = refusal(&[logs.path().into()]);
        let [head, one, other] = Vec::from_iter(message.split("\n  run "))
            .try_into()
            .unwrap();
        assert_has(head, "2 different runs");
        assert_has(one, "monday/a.json");
        assert_has(other, "tuesday/b.json");
    }
}

#[test]
fn captures_of_jax_are_one_run_if_hosts_differ_and_times_agree() {
    for (second, is_one_run) in [
        ("10_00_02/node", false),
        ("10_05_00/other", false),
        ("10_00_02/other", true),
    ] {
        let logs = Scratch::new();
        for name in ["09_59_59/node", second] {
            let events = [process_name(1, "/host:CPU"), span("", name, 5, 5)];
            logs.profile(&format!("profile/2026_01_31_{name}.trace.json"), &events);
        }
        match is_one_run {
            true => assert_eq!(import(logs.path()).ranks.len(), 2),
            false => assert_has(refusal(&[logs.path().into()]), "2 different runs"),
        }
    }
}

#[test]
fn ranks_that_are_named_one_by_one_may_have_any_clocks() {
    let logs = Scratch::new();
    let files = [
        FIRST.rank(0).write(&logs, "0.json"),
        NEXT_DAY.rank(1).pid(2).write(&logs, "1.json"),
    ];
    assert_eq!(try_import(&files).unwrap().ranks.len(), 2);
}

#[test]
fn a_servers_replicas_each_have_a_rank_0() {
    let logs = Scratch::new();
    for replica in 0..2 {
        let cycle = Cycle {
            world_size: 1,
            ..FIRST.rank(0).pid(replica + 1)
        };
        cycle.write(&logs, &format!("dp{replica}_tp0_rank0.json"));
    }
    let processes = import(logs.path()).table("SELECT rank, pid FROM processes ORDER BY rank");
    assert_eq!(processes, json!([[0, 1], [1, 2]]));
}

#[test]
fn cycles_that_number_their_steps_afresh_count_on() {
    let logs = Scratch::new();
    FIRST.write(&logs, "a.json");
    Cycle {
        first_id: 50,
        ..NEXT_DAY
    }
    .write(&logs, "b.json");
    let trace = import(logs.path());
    assert_eq!((trace.ranks.len(), trace.ranks[0].steps), (1, 4));
    trace.assert_warned("two profiles of one process");
    let steps = trace.rows("SELECT step FROM steps ORDER BY start_ns");
    assert_eq!(
        steps,
        trace.rows("SELECT DISTINCT step FROM steps ORDER BY step")
    );
    assert_eq!(
        steps,
        trace.rows("SELECT step FROM kernels ORDER BY start_ns")
    );
    let again = import_bytes(trace.export());
    for part in ["steps", "sources"] {
        assert_eq!(content(&again, part), content(&trace, part));
    }
}

#[test]
fn a_copy_counts_once() {
    let logs = Scratch::new();
    let file = FIRST.write(&logs, "a.json");
    logs.write("a.json.gz", gzip(&fs::read(file).unwrap()));
    let trace = import(logs.path());
    assert_eq!(trace.count("kernels"), 2);
    trace.assert_warned("repeats");
}

#[test]
fn a_merge_names_its_ranks_in_its_pids() {
    for (pids, ranks) in [
        (["[TP03] 7", "[TP01] 8"], [3, 1]),
        (["[TP00-PP01] 7", "[TP00-PP00] 8"], [1, 0]),
        (["rank 4: 7", "rank 2: 8"], [4, 2]),
    ] {
        let trace = import_events(&pids.map(|pid| FIRST.events(pid.into())).concat());
        assert_eq!(
            trace.table("SELECT pid, rank, count(op_id) FROM kernels GROUP BY ALL ORDER BY pid"),
            json!([[7, ranks[0], 2], [8, ranks[1], 2]])
        );
    }
}

#[test]
fn a_merge_that_does_not_name_its_ranks_gets_no_verdict() {
    let trace = import_events(&[7, 8].map(|pid| FIRST.events(pid.into())).concat());
    assert_has(&trace.verdict()["headline"], "mixes several processes");
}
