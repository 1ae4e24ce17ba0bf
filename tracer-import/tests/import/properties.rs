//! Seeded traces, in any spelling, order and compression, against the model that made them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::ops::Range;

use fastrand::Rng;
use flate2::read::GzDecoder;
use serde_json::{Value, json};

use crate::checks::{items, sorted, text};
use crate::exports::{assert_same_rows, assert_survives_export, content};
use crate::imported::{import, import_bytes, try_import};
use crate::inputs::{Scratch, With, gzip, span};

const BASE_NS: i64 = 1_790_000_000_000_000_000;
const NAMES: [&str; 8] = [
    "aten::mm",
    "aten::add_",
    "é😀",
    "a \"b\", c",
    "back\\slash\\",
    "}, {",
    "</script>",
    "=1+1\n",
];
const THREADS: [i64; 4] = [7, 4_000_000, -549_452_224, (1 << 47) + 1];

fn pick<T: Copy, const N: usize>(rng: &mut Rng, options: [T; N]) -> T {
    options[rng.usize(..N)]
}

/// One rank's events, with times in nanoseconds, and the rows that `content` must give for them.
struct Model {
    rng: Rng,
    rank: u32,
    next_id: u32,
    steps: Vec<(usize, Range<i64>)>,
    events: Vec<Value>,
    rows: BTreeMap<&'static str, Vec<Value>>,
}

/// What encloses a span or a call.
#[derive(Clone)]
struct Parent {
    /// Its name, start and duration.
    columns: Value,
    is_in_op: bool,
    depth: u32,
}

impl Model {
    fn new(mut rng: Rng, rank: u32, size: i64) -> Self {
        let start = BASE_NS + 10_i64.pow(12);
        let edges = BTreeSet::from_iter((0..2 * rng.usize(..4)).map(|_| start + rng.i64(0..size)));
        let edges = Vec::from_iter(edges);
        let steps = edges.chunks_exact(2).map(|it| it[0]..it[1]);
        let mut threads = THREADS;
        rng.shuffle(&mut threads);
        let mut model = Self {
            next_id: rng.u32(1..1 << 31),
            rng,
            rank,
            steps: (3..).step_by(2).zip(steps).collect(),
            events: Vec::new(),
            rows: BTreeMap::new(),
        };
        for (step, times) in model.steps.clone() {
            model.add(
                "user_annotation",
                &format!("ProfilerStep#{step}"),
                7,
                &times,
                json!({}),
            );
            model.expect(
                "steps",
                &[json!([rank, step, times.start, times.end - times.start])],
            );
        }
        let root = Parent {
            columns: json!([null, null, null]),
            is_in_op: false,
            depth: 0,
        };
        for &tid in &threads[..2] {
            model.fill(tid, start..start + size, &root);
        }
        model.launch(7, start - 9..start - 5, &root);
        model.work(None, start, json!([null, "none", null, null, null]), &root);
        model
    }

    fn add(&mut self, category: &str, name: &str, tid: i64, times: &Range<i64>, args: Value) {
        let event = span(category, name, times.start, times.end - times.start);
        self.events
            .push(event.with(json!({"pid": 42, "tid": tid})).args(args));
    }

    fn expect(&mut self, part: &'static str, columns: &[Value]) {
        let row = columns.iter().flat_map(items).cloned().collect();
        self.rows.entry(part).or_default().push(row);
    }

    fn step_at(&self, time: i64) -> Option<usize> {
        self.steps
            .iter()
            .find(|it| it.1.contains(&time))
            .map(|it| it.0)
    }

    /// Children may touch each other, and share one end with their parent.
    fn fill(&mut self, tid: i64, whole: Range<i64>, parent: &Parent) {
        let points = BTreeSet::from_iter((0..7).map(|_| match self.rng.u8(..6) {
            0 => whole.start,
            1 => whole.end,
            _ => self.rng.i64(whole.start..=whole.end),
        }));
        for (&start, &end) in points.iter().zip(points.iter().skip(1)) {
            if whole == (start..end) || self.rng.f64() < 0.2 {
                continue;
            }
            if parent.depth == 4 || (parent.depth > 0 && self.rng.f64() < 0.4) {
                let end = pick(&mut self.rng, [start, end]);
                self.launch(tid, start..end, parent);
                continue;
            }
            let (category, kind) = pick(
                &mut self.rng,
                [("cpu_op", "op"), ("user_annotation", "annotation")],
            );
            let name = pick(&mut self.rng, NAMES);
            self.add(category, name, tid, &(start..end), json!({}));
            let this = Parent {
                columns: json!([name, start, end - start]),
                is_in_op: parent.is_in_op || kind == "op",
                depth: parent.depth + 1,
            };
            let (first, rest) = (
                json!([self.rank, tid, kind]),
                json!(["ok", self.step_at(start), null, null, null]),
            );
            self.expect(
                "ops",
                &[first, this.columns.clone(), rest, parent.columns.clone()],
            );
            self.fill(tid, start..end, &this);
        }
    }

    fn launch(&mut self, tid: i64, times: Range<i64>, op: &Parent) {
        self.next_id += self.rng.u32(1..9);
        let (id, start, step) = (self.next_id, times.start, self.step_at(times.start));
        let name = pick(&mut self.rng, ["cudaLaunchKernel", "hipGraphLaunch"]);
        self.add(
            "cuda_runtime",
            name,
            tid,
            &times,
            json!({"correlation": id}),
        );
        let row = json!([self.rank, tid, name, start, times.end - start, id, step]);
        self.expect("calls", &[row, op.columns.clone()]);
        let origin = match name {
            "hipGraphLaunch" => "graph",
            _ if op.is_in_op => "op",
            _ => "none",
        };
        for _ in 0..self.rng.u8(..3) {
            let delay = self.rng.i64(-50..1_000_000);
            self.work(
                Some(id),
                start + delay,
                json!([step, origin, id, name, start]),
                op,
            );
        }
    }

    /// `from_call` are the columns that its call gives it.
    fn work(&mut self, id: Option<u32>, start: i64, from_call: Value, op: &Parent) {
        let (dur, stream) = (self.rng.i64(0..3000), self.rng.i64(0..3));
        let link = id.map_or(json!({}), |id| json!({"correlation": id}));
        let (args, times) = (
            json!({"device": 1, "stream": stream}).with(link),
            start..start + dur,
        );
        let (part, own) = if self.rng.f64() < 0.8 {
            let name = pick(&mut self.rng, NAMES);
            self.add(
                "kernel",
                name,
                stream,
                &times,
                args.with(json!({"grid": [dur, 1, 1]})),
            );
            ("kernels", json!([name, dur, null, null]))
        } else {
            let name = "Memcpy DtoH (Device -> Pinned)";
            self.add(
                "gpu_memcpy",
                name,
                stream,
                &times,
                args.with(json!({"bytes": dur})),
            );
            ("copies", json!(["DtoH", dur, false]))
        };
        let place = json!([self.rank, start, dur, 1, stream]);
        self.expect(part, &[own, place, from_call, op.columns.clone()]);
    }
}

/// The text of the model's file.
fn spell(model: &Model, rng: &mut Rng, padding: usize) -> String {
    let (base, is_of_2021, is_indented) = (pick(rng, [0, BASE_NS]), rng.bool(), rng.bool());
    let mut events = Vec::from_iter(model.events.iter().map(|event| {
        let filler = json!({"x": [{"}": "]"}, "y".repeat(rng.usize(..=padding))]});
        let event = event.clone().args(filler);
        let members = event.as_object().unwrap().iter().map(|(key, value)| {
            let value = match (key.as_str(), value.as_str()) {
                ("cat", Some("kernel")) if is_of_2021 => "\"Kernel\"".to_owned(),
                ("cat", Some("cuda_runtime")) if is_of_2021 => "\"Runtime\"".to_owned(),
                ("cat", Some("cpu_op")) if is_of_2021 => "\"Operator\"".to_owned(),
                ("tid", _) if rng.bool() => format!("\"{value}\""),
                ("ts", _) => micros(value.as_i64().unwrap() - base, rng),
                ("dur", _) => micros(value.as_i64().unwrap(), rng),
                _ if is_indented => format!("{value:#}"),
                _ => value.to_string(),
            };
            format!("\"{key}\": {value}")
        });
        object(members.collect(), if is_indented { "\n " } else { "" }, rng)
    }));
    rng.shuffle(&mut events);
    let members = vec![
        format!("\"traceEvents\": [{}]", events.join(",\n")),
        format!("\"baseTimeNanoseconds\": {base}"),
        format!("\"distributedInfo\": {}", json!({"rank": model.rank})),
    ];
    let file = object(members, "", rng);
    match rng.bool() {
        true => file.replace("é😀", r"\u00e9\ud83d\ude00"),
        false => file,
    }
}

fn object(mut members: Vec<String>, space: &str, rng: &mut Rng) -> String {
    rng.shuffle(&mut members);
    format!("{{{space}{}{space}}}", members.join(&format!(",{space}")))
}

fn micros(ns: i64, rng: &mut Rng) -> String {
    let (whole, part) = (ns / 1000, ns % 1000);
    match rng.u8(..4) {
        0 => format!("{whole}.{part:03}"),
        1 => format!("\"{whole}.{part:03}\""),
        2 => format!("{whole}{part:03}e-3"),
        _ => format!("{whole}.{part:03}0000000001"),
    }
}

/// In two frames.
fn pack(content: &[u8], rng: &mut Rng) -> Vec<u8> {
    let zstd = |it: &[u8]| zstd::encode_all(it, 1).unwrap();
    let compress = pick::<fn(&[u8]) -> Vec<u8>, 3>(rng, [<[u8]>::to_vec, gzip, zstd]);
    let (first, second) = content.split_at(rng.usize(..content.len()));
    [compress(first), compress(second)].concat()
}

#[test]
fn an_import_gives_the_model_and_so_does_its_export() {
    for seed in 0..12 {
        println!("seed {seed}");
        let (rng, logs) = (&mut Rng::with_seed(seed), Scratch::new());
        let (size, count) = (pick(rng, [40, 10_000, 1_000_000_000]), rng.usize(1..=3));
        let ranks = rng.choose_multiple(0..9, count);
        let models = Vec::from_iter(
            ranks
                .into_iter()
                .map(|rank| Model::new(rng.fork(), rank, size)),
        );
        for (index, model) in models.iter().enumerate() {
            // Padding makes events straddle the reader's chunks.
            let padding = pick(rng, [0, 40_000]);
            let file = spell(model, rng, padding);
            logs.write(&format!("{index}.bin"), pack(file.as_bytes(), rng));
        }
        let trace = import(logs.path());
        for part in ["ops", "calls", "kernels", "copies", "steps"] {
            let expected = models.iter().filter_map(|it| it.rows.get(part)).flatten();
            assert_same_rows(
                &content(&trace, part),
                &sorted(expected.cloned().collect()),
                part,
            );
        }
        assert_eq!(trace.value("SELECT sum(count) FROM losses"), models.len());
        assert_survives_export(&trace);
    }
}

#[test]
fn a_file_that_is_cut_anywhere_keeps_its_whole_events() {
    for seed in 0..10 {
        let rng = &mut Rng::with_seed(seed);
        let lines =
            Vec::from_iter((1..=500).map(|ts| text(&span("kernel", pick(rng, NAMES), ts, 1))));
        let file = format!("{{\"traceEvents\": [\n{}\n]}}", lines.join("\n,")).into_bytes();
        let is_packed = seed % 2 == 1;
        let mut cut = if is_packed { gzip(&file) } else { file };
        cut.truncate(rng.usize(cut.len() / 2..cut.len()));
        let mut left = Vec::new();
        match is_packed {
            true => drop(GzDecoder::new(&cut[..]).read_to_end(&mut left).unwrap_err()),
            false => left.clone_from(&cut),
        }
        let (trace, readable) = (import_bytes(cut), String::from_utf8_lossy(&left));
        let whole = lines.iter().filter(|line| readable.contains(*line)).count();
        assert_eq!(trace.count("kernels"), whole, "seed {seed}");
        trace.assert_warned(&format!("byte {}", left.len()));
    }
}

#[test]
fn random_damage_never_crashes_the_reader() {
    let (rng, scratch) = (&mut Rng::with_seed(0), Scratch::new());
    let file = spell(&Model::new(rng.fork(), 0, 1000), rng, 0);
    let survivors = (0..60).filter(|_| {
        let mut damaged = file.clone().into_bytes();
        for _ in 0..20 {
            let at = rng.usize(..damaged.len() - 2);
            let noise = [(); 2].map(|()| pick(rng, *b"\"\\{}[],:-9e\xff\n"));
            damaged.splice(at..at + rng.usize(..3), noise);
        }
        try_import(&[scratch.write("damaged", damaged)]).is_ok()
    });
    assert!(survivors.count() > 0);
}
