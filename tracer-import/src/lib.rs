//! Reads other profilers' files into a trace. Start at [`import`].
//!
//! `files` finds the files, and `formats` has an importer for each kind: **a new one goes there**.
//! A file's events come in any order, and what they mean may be said only at its end, so an importer
//! only fills a `parsed::Parsed`, which sorts them on disk. `recordings` works out what the files
//! are to each other, and so their ranks. `replay` then passes each through the join to the writer.
//! Nsight Compute's files hold no events, and go their own way through `ncu`.

mod files;
mod flaws;
mod formats;
mod json;
mod ncu;
mod parsed;
mod rank_names;
mod recordings;
mod refusal;
mod replay;
mod stream;
mod wire;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use tracer_store::writer::Writer;
use tracer_store::{Manifest, Progress};

use self::files::Candidate;
use self::flaws::Flaws;
use self::formats::Content;
use self::ncu::Profile;
use self::parsed::Parsed;
use self::recordings::Recording;
use self::refusal::NoTrace;
use self::replay::Replayer;
use self::stream::Stream;

/// About how much of a file's time goes into reading it, and not into storing it.
const READING_SHARE: f64 = 0.65;
/// How many skipped files a message names.
const MAX_LISTED: usize = 5;
/// What the files that wait for a rank may keep in memory. The others are read a second time.
const MAX_KEPT_BYTES: u64 = 32 << 20;

/// Hears how an import goes.
pub trait Observer {
    /// The trace's folder exists now, and holds nothing but this import's work.
    fn created(&self) {}
    /// `share` is of the whole import.
    fn progress(&self, _file: &str, _share: f64) {}
    fn warn(&self, message: &str);
}

/// Makes the folder `trace`, which must not exist, from files and folders of files. Returns what
/// each rank holds. If it fails, the folder is removed again.
///
/// `step_on` names what makes steps, in place of any that the files mark.
pub fn import(
    inputs: &[PathBuf],
    trace: &Path,
    step_on: Option<&str>,
    observer: &dyn Observer,
) -> Result<Vec<Progress>> {
    let files = files::find(inputs)?;
    Writer::create_folder(trace)?;
    observer.created();
    let imported = import_files(inputs, &files, trace, step_on, observer);
    if imported.is_err() {
        // Why the import failed matters more than why this does.
        let _ = std::fs::remove_dir_all(trace);
    }
    imported
}

fn import_files(
    inputs: &[PathBuf],
    files: &[Candidate],
    trace: &Path,
    step_on: Option<&str>,
    observer: &dyn Observer,
) -> Result<Vec<Progress>> {
    let mut import = Import::new(files, trace, step_on, observer)?;
    let (mut recordings, mut skipped) = (Vec::<Recording>::new(), Vec::new());
    let (mut waiting, mut kept_bytes) = (Vec::new(), 0);
    let mut profiles = Vec::new();
    for (place, file) in files.iter().enumerate() {
        let parsed = match import.read(file) {
            Err(error) if error.is::<NoTrace>() && !file.is_named => {
                skipped.push((file, error.downcast::<NoTrace>()?));
                continue;
            }
            Err(error) => return Err(error),
            Ok(Content::KernelMetrics(profile)) => {
                profiles.push((file, *profile));
                continue;
            }
            Ok(Content::Timeline(parsed)) => *parsed,
        };
        let mut found = Recording::all_of(file, &parsed);
        if let Some(original) = recordings::original(&found, &recordings) {
            let (name, original) = (&file.name, &original.name);
            observer.warn(&format!("left out {name:?}: it repeats {original:?}"));
            continue;
        }
        recordings::settle_replicas(&mut found, &recordings);
        // Only a file that tells its one rank is sure of its place before the rest have been read.
        if found.len() == 1 && found[0].told.is_some() {
            import.store(file, parsed, &[found[0].told])?;
        } else {
            kept_bytes += parsed.bytes();
            let is_last = place + 1 == files.len();
            let is_kept = kept_bytes <= MAX_KEPT_BYTES || is_last || !file.path.is_file();
            let places = recordings.len()..recordings.len() + found.len();
            waiting.push((file, places, is_kept.then_some(parsed)));
        }
        recordings.extend(found);
    }
    if recordings.is_empty() && profiles.is_empty() {
        bail!(
            "{:?} is not a trace: it has no manifest.json, and no file of a known profiler{}",
            inputs.first().map_or(Path::new(""), |it| it),
            list(&skipped)
        );
    }
    let ranks = recordings::ranks(&recordings, &|warning| observer.warn(warning))?;
    for (file, places, parsed) in waiting {
        if ranks[places.clone()].iter().any(Option::is_some) {
            let parsed = parsed.map_or_else(|| import.read_again(file), Ok)?;
            import.store(file, parsed, &ranks[places])?;
        }
    }
    if !skipped.is_empty() {
        observer.warn(&format!("skipped what is not a trace{}", list(&skipped)));
    }
    import.finish(profiles)
}

/// Reads and stores files, and shows how far that has come.
struct Import<'a> {
    trace: &'a Path,
    observer: &'a dyn Observer,
    replayer: Replayer<'a>,
    /// The first file that is stored takes these as its own.
    folder_flaws: Flaws,
    total_bytes: f64,
    bytes_done: f64,
}

impl<'a> Import<'a> {
    fn new(
        files: &[Candidate],
        trace: &'a Path,
        step_on: Option<&'a str>,
        observer: &'a dyn Observer,
    ) -> Result<Self> {
        let mut folder_flaws = Flaws::default();
        for file in files {
            if let Some(flaw) = file.stands_for_a_trace() {
                folder_flaws.note(flaw, || format!("{:?}", file.name));
            }
        }
        Ok(Self {
            trace,
            observer,
            replayer: Replayer::new(trace, step_on)?,
            folder_flaws,
            total_bytes: files.iter().map(|it| it.bytes).sum::<u64>().max(1) as f64,
            bytes_done: 0.0,
        })
    }

    fn read(&mut self, file: &Candidate) -> Result<Content> {
        let progress = self.begin(file, READING_SHARE);
        let stream = Stream::open(&file.path, &progress);
        let content = stream.and_then(|it| formats::read(it, &file.name, self.trace));
        content.with_context(|| cannot_import(file))
    }

    fn read_again(&mut self, file: &Candidate) -> Result<Parsed> {
        match self.read(file)? {
            Content::Timeline(parsed) => Ok(*parsed),
            Content::KernelMetrics(_) => bail!("{}: it changed meanwhile", cannot_import(file)),
        }
    }

    fn store(&mut self, file: &Candidate, mut parsed: Parsed, ranks: &[Option<i32>]) -> Result<()> {
        parsed.flaws.append(std::mem::take(&mut self.folder_flaws));
        let progress = self.begin(file, 1.0 - READING_SHARE);
        let flaws = self.replayer.add(parsed, ranks, &file.name, &progress);
        for warning in flaws.with_context(|| cannot_import(file))?.warnings() {
            self.observer.warn(&format!("{}: {warning}", file.name));
        }
        Ok(())
    }

    /// Starts on `part` of the work on `file`. The result takes the share of that which is done.
    fn begin<'f>(&mut self, file: &'f Candidate, part: f64) -> impl Fn(f64) + use<'a, 'f> {
        let (before, bytes) = (self.bytes_done, part * file.bytes as f64);
        let (observer, total) = (self.observer, self.total_bytes);
        self.bytes_done += bytes;
        move |share| observer.progress(&file.name, ((before + share * bytes) / total).min(1.0))
    }

    fn finish(self, profiles: Vec<(&Candidate, Profile)>) -> Result<Vec<Progress>> {
        (self.replayer.complaint.iter()).for_each(|it| self.observer.warn(it));
        let unlaunched = self.replayer.unlaunched;
        if unlaunched > 0 {
            self.observer.warn(&format!(
                "device work without its launch ({unlaunched} in all): stored without op and step"
            ));
        }
        let mut ranks = self.replayer.counts();
        ncu::store(profiles, self.trace, &mut ranks, &|it| {
            self.observer.warn(it)
        })?;
        Manifest::new(true).write(self.trace)?;
        Ok(ranks.into_values().collect())
    }
}

fn cannot_import(file: &Candidate) -> String {
    format!("cannot import {:?}", file.path)
}

/// One line for each of the first few. Those that could be converted come first.
fn list(skipped: &[(&Candidate, NoTrace)]) -> String {
    let mut skipped: Vec<_> = skipped.iter().collect();
    skipped.sort_by_key(|(_, refusal)| refusal.remedy.is_none());
    let lines = skipped.iter().take(MAX_LISTED).map(|(file, refusal)| {
        let remedy = refusal.remedy.iter().map(|remedy| format!("; {remedy}"));
        let remedy: String = remedy.collect();
        format!("\n  {:?}: {}{remedy}", file.name, refusal.cause)
    });
    let more = skipped.len().saturating_sub(MAX_LISTED);
    let more = (more > 0).then(|| format!("\n  and {more} more"));
    lines.chain(more).collect()
}
