//! An imported trace, and every call that the tests make into the crates that read one.

use std::cell::{OnceCell, RefCell};
use std::fmt;
use std::path::{Path, PathBuf};

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::{Value, json};
use tempfile::TempDir;
use tracer_export::{ExportFormat, ExportOptions, Selection};
use tracer_query::{Format, Session, Trace};
use tracer_report::{Diff, Report};
use tracer_store::Progress;

use crate::checks::{assert_has, text};
use crate::inputs::Scratch;

pub struct Imported {
    folder: TempDir,
    pub ranks: Vec<Progress>,
    pub warnings: Vec<String>,
    session: OnceCell<RefCell<Session>>,
}

#[derive(Default)]
struct Warnings(RefCell<Vec<String>>);

impl tracer_import::Observer for Warnings {
    fn warn(&self, message: &str) {
        self.0.borrow_mut().push(message.to_owned());
    }
}

pub fn import(input: impl AsRef<Path>) -> Imported {
    try_import(&[input.as_ref().into()]).unwrap()
}

pub fn import_bytes(content: impl AsRef<[u8]>) -> Imported {
    import(Scratch::new().write("a.json", content))
}

pub fn import_events(events: &[Value]) -> Imported {
    import(Scratch::new().profile("a.json", events))
}

/// The message of an import that has to fail.
pub fn refusal(inputs: &[PathBuf]) -> String {
    try_import(inputs).err().expect("it was imported")
}

/// Also checks that an import leaves a trace if it succeeds, and nothing if it fails.
pub fn try_import(inputs: &[PathBuf]) -> Result<Imported, String> {
    try_import_on(inputs, None)
}

pub fn try_import_on(inputs: &[PathBuf], step_on: Option<&str>) -> Result<Imported, String> {
    let (folder, warnings) = (TempDir::new().unwrap(), Warnings::default());
    let ranks = tracer_import::import(inputs, &folder.path().join("trace"), step_on, &warnings);
    let entries = folder.path().read_dir().unwrap().count();
    assert_eq!(entries, usize::from(ranks.is_ok()));
    Ok(Imported {
        ranks: ranks.map_err(|error| format!("{error:#}"))?,
        folder,
        warnings: warnings.0.into_inner(),
        session: OnceCell::new(),
    })
}

impl Imported {
    pub fn path(&self) -> PathBuf {
        self.folder.path().join("trace")
    }

    #[track_caller]
    pub fn assert_warned(&self, words: &str) {
        assert_has(self.warnings.join("\n"), words);
    }

    /// Each row is an array.
    pub fn rows(&self, query: &str) -> Vec<Value> {
        let session = self.session.get_or_init(|| session(&self.path()).into());
        rows(&mut session.borrow_mut(), query)
    }

    /// All rows as one array, to compare with a `json!`.
    pub fn table(&self, query: &str) -> Value {
        self.rows(query).into()
    }

    #[track_caller]
    pub fn row(&self, query: &str) -> Value {
        let [row] = self.rows(query).try_into().unwrap();
        row
    }

    #[track_caller]
    pub fn value(&self, query: &str) -> Value {
        self.row(query)[0].take()
    }

    pub fn count(&self, rows: &str) -> Value {
        self.value(&format!("SELECT count(*) FROM {rows}"))
    }

    /// An object from the first column to the second.
    pub fn pairs(&self, query: &str) -> Value {
        let rows = self.rows(query).into_iter();
        rows.map(|row| (text(&row[0]), row[1].clone())).collect()
    }

    pub fn losses(&self) -> Value {
        self.pairs("SELECT reason, sum(count) FROM losses GROUP BY 1")
    }

    pub fn export(&self) -> Vec<u8> {
        export(&self.path(), Selection::default())
    }

    pub fn export_step(&self, step: u32) -> Vec<u8> {
        let steps = Some(vec![step..=step]);
        export(
            &self.path(),
            Selection {
                steps,
                ..Selection::default()
            },
        )
    }

    pub fn export_times(&self, times_ns: std::ops::Range<i64>) -> Vec<u8> {
        let durations = Some(vec![times_ns]);
        export(
            &self.path(),
            Selection {
                durations,
                ..Selection::default()
            },
        )
    }

    /// What `systrace report` prints as text, and as JSON.
    pub fn printed_report(&self) -> (String, String) {
        let report = Report::of(&Trace::open(&self.path()).unwrap()).unwrap();
        let mut json = Vec::new();
        report.write_json(&mut json).unwrap();
        (report.text().to_string(), String::from_utf8(json).unwrap())
    }

    pub fn report(&self) -> Value {
        serde_json::from_str(&self.printed_report().1).unwrap()
    }

    pub fn verdict(&self) -> Value {
        self.report()["verdict"].take()
    }

    /// A folder that is a trace already.
    pub fn stored(trace: &Path) -> Self {
        let folder = TempDir::new().unwrap();
        std::os::unix::fs::symlink(trace, folder.path().join("trace")).unwrap();
        Self {
            folder,
            ranks: Vec::new(),
            warnings: Vec::new(),
            session: OnceCell::new(),
        }
    }
}

/// What `systrace diff` prints as text, and as JSON.
pub fn printed_diff(
    a: &Imported,
    b: &Imported,
    b_name: &str,
    limit: Option<f64>,
) -> (String, String) {
    let [a, b] = [a, b].map(|it| Trace::open(&it.path()).unwrap());
    let diff = Diff::of((&a, Path::new("a")), (&b, Path::new(b_name)), limit).unwrap();
    let mut json = Vec::new();
    diff.write_json(&mut json).unwrap();
    (diff.page().to_string(), String::from_utf8(json).unwrap())
}

pub fn diff_with_limit(a: &Imported, b: &Imported, limit: Option<f64>) -> Value {
    serde_json::from_str(&printed_diff(a, b, "b", limit).1).unwrap()
}

pub fn diff(a: &Imported, b: &Imported) -> Value {
    diff_with_limit(a, b, None)
}

/// The outcome of `--fail-over 5%`.
pub fn gate(a: &Imported, b: &Imported) -> Value {
    diff_with_limit(a, b, Some(0.05))["gate"]["outcome"].take()
}

fn export(trace: &Path, selection: Selection) -> Vec<u8> {
    let options = ExportOptions {
        selection,
        ..ExportOptions::new(ExportFormat::Chrome)
    };
    let (trace, mut out) = (Trace::open(trace).unwrap(), Vec::new());
    tracer_export::export(&trace, &options, &mut out, &mut |_| {}).unwrap();
    out
}

fn session(trace: &Path) -> Session {
    Trace::open(trace).unwrap().session().unwrap()
}

fn rows(session: &mut Session, query: &str) -> Vec<Value> {
    let mut out = Vec::new();
    let ran = session.run(query, Format::Json, &mut out, || false);
    ran.unwrap_or_else(|error| panic!("{query}: {error:#}"));
    let rows: Vec<Row> = serde_json::from_slice(&out).unwrap();
    rows.into_iter().map(|row| json!(row.0)).collect()
}

/// An object's values in their order, which a `Value` would lose.
struct Row(Vec<Value>);

impl<'de> Deserialize<'de> for Row {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Row {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a row")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((_, value)) = map.next_entry::<String, _>()? {
            self.0.push(value);
        }
        Ok(self)
    }
}
