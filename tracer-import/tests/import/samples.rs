//! Files that real profilers wrote: the project's own, and those in the folder
//! `SYSTRACE_TEST_TRACES`, which holds `real/` and `odd/`. Tests of those skip without it.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use flate2::read::GzDecoder;
use serde_json::{Map, Value};

pub const H100_TORCH: &str = "h100-torch.json.gz";

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../tests/fixtures")
        .join(name)
}

/// `real` or `odd`.
pub fn folder(kind: &str) -> Option<PathBuf> {
    let Some(traces) = std::env::var_os("SYSTRACE_TEST_TRACES").filter(|it| !it.is_empty()) else {
        eprintln!("skipped: set SYSTRACE_TEST_TRACES to a folder that holds real/ and odd/");
        return None;
    };
    Some(Path::new(&traces).join(kind))
}

/// What is known of each file of such a folder, by its name.
pub fn expected(folder: &Path) -> Map<String, Value> {
    serde_json::from_slice(&fs::read(folder.join("expected.json")).unwrap()).unwrap()
}

pub fn unzip(path: &Path) -> String {
    let mut text = String::new();
    GzDecoder::new(File::open(path).unwrap())
        .read_to_string(&mut text)
        .unwrap();
    text
}

pub fn events(path: &Path) -> Vec<Value> {
    let mut file: Value = serde_json::from_str(&unzip(path)).unwrap();
    serde_json::from_value(file["traceEvents"].take()).unwrap()
}

/// The host's rows of PyTorch's `key_averages()` for [`H100_TORCH`], by name.
pub fn h100_key_averages() -> Map<String, Value> {
    let rows = unzip(&fixture("h100-torch-key-averages.json.gz"));
    let rows: Vec<Value> = serde_json::from_str(&rows).unwrap();
    let rows = rows.into_iter().filter(|row| row["type"] == "CPU");
    rows.map(|row| (crate::checks::text(&row["key"]), row))
        .collect()
}
