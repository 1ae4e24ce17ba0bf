//! Finds the files to import.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use tracer_store::losses::Loss;

use crate::refusal::LFS_POINTER;

/// TensorBoard's layout, `logs/run/plugins/profile/TIME/`, is the deepest.
const MAX_DEPTH: usize = 5;
/// In a folder of Ascend's, the other files are the raw data of this one.
const ASCEND_TRACE: &str = "ASCEND_PROFILER_OUTPUT/trace_view.json";
/// JAX can write this copy beside each host's trace.
const JAX_COPY: &str = "perfetto_trace.json.gz";
/// A file with the first ending is passed over for one with the second, if only that differs.
/// XLA's JSON stops at a million events, and a report needs nsys.
const LESSER_FORMS: [(&str, &str); 2] =
    [(".trace.json.gz", ".xplane.pb"), (".nsys-rep", ".sqlite")];

pub struct Candidate {
    pub path: PathBuf,
    /// Its path from the folder that holds all the inputs.
    pub name: String,
    pub bytes: u64,
    /// Whether the user named it, so that it must be a trace.
    pub is_named: bool,
}

impl Candidate {
    /// Set if a trace should be here: a profiler that dies before its first write leaves an empty
    /// file, and a checkout without Git LFS a pointer.
    pub fn stands_for_a_trace(&self) -> Option<Loss> {
        let name = self.name.trim_end_matches(".gz").trim_end_matches(".zst");
        let endings = [".json", ".sqlite", ".xplane.pb", ".nsys-rep"];
        if self.is_named || self.bytes > 1024 || !endings.iter().any(|it| name.ends_with(it)) {
            return None;
        }
        match fs::read(&self.path).ok()? {
            content if content.is_empty() => Some(Loss::EmptyFile),
            content => content.starts_with(LFS_POINTER).then_some(Loss::LfsPointer),
        }
    }
}

pub fn find(inputs: &[PathBuf]) -> Result<Vec<Candidate>> {
    let (mut candidates, root) = (Vec::new(), common_folder(inputs));
    for input in inputs {
        let metadata = fs::metadata(input).with_context(|| {
            format!("cannot read {input:?} (check the path and its permissions)")
        })?;
        let mut paths = Vec::new();
        if !metadata.is_dir() {
            paths.push(input.clone());
        } else if is_trace(input) {
            bail!("{input:?} is a systrace trace already; give it to `systrace report` as it is");
        } else {
            walk(input, 0, &mut paths)?;
            paths.sort_by_cached_key(|path| natural_order(path));
            // A link such as `latest` leads to files that have been found already.
            let mut seen = HashSet::new();
            paths.retain(|path| seen.insert(fs::canonicalize(path).unwrap_or(path.clone())));
        }
        let is_named = !metadata.is_dir();
        candidates.extend(paths.into_iter().map(|path| {
            let name = root.and_then(|root| path.strip_prefix(root).ok());
            Candidate {
                name: name.unwrap_or(&path).to_string_lossy().into_owned(),
                bytes: fs::metadata(&path).map_or(0, |metadata| metadata.len()),
                is_named,
                path,
            }
        }));
    }
    Ok(candidates)
}

fn common_folder(inputs: &[PathBuf]) -> Option<&Path> {
    let holds_all =
        |folder: &&Path| folder.is_dir() && inputs.iter().all(|input| input.starts_with(folder));
    inputs.first()?.ancestors().find(holds_all)
}

fn is_trace(folder: &Path) -> bool {
    tracer_store::Manifest::read(folder).is_ok()
}

fn walk(folder: &Path, depth: usize, paths: &mut Vec<PathBuf>) -> Result<()> {
    let ascend = [ASCEND_TRACE, "trace_view.json"].map(|name| folder.join(name));
    let is_ascend_output = folder.ends_with("ASCEND_PROFILER_OUTPUT");
    if let Some(trace) = Some(&ascend[usize::from(is_ascend_output)]).filter(|it| it.is_file()) {
        paths.push(trace.clone());
        return Ok(());
    }
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let entries =
        entries.with_context(|| format!("cannot list {folder:?} (check its permissions)"))?;
    let names: HashSet<_> = (entries.iter().map(fs::DirEntry::file_name))
        .map(|name| name.to_string_lossy().into_owned())
        .collect();
    let (json, xplane) = LESSER_FORMS[0];
    let has_jax_trace = names
        .iter()
        .any(|it| it.ends_with(json) || it.ends_with(xplane));
    for entry in entries {
        let (name, path) = (entry.file_name(), entry.path());
        let name = name.to_string_lossy();
        let has_better_form = LESSER_FORMS.iter().any(|(lesser, better)| {
            (name.strip_suffix(lesser)).is_some_and(|it| names.contains(&format!("{it}{better}")))
        });
        if name.starts_with('.') || has_better_form || (has_jax_trace && name == JAX_COPY) {
            continue;
        }
        if path.is_file() {
            paths.push(path);
        } else if path.is_dir() && depth < MAX_DEPTH && !is_trace(&path) {
            walk(&path, depth + 1, paths)?;
        }
    }
    Ok(())
}

/// Puts `9.json` before `10.json`.
fn natural_order(path: &Path) -> Vec<(usize, Vec<u8>)> {
    let bytes = path.as_os_str().as_encoded_bytes();
    let runs = bytes.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let key = |run: &[u8]| {
        (
            run.len() * usize::from(run[0].is_ascii_digit()),
            run.to_vec(),
        )
    };
    runs.map(key).collect()
}
