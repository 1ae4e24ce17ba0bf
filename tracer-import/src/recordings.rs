//! Works out what each file of a folder is: a rank, a later cycle of one, a front end, a merge of
//! other files, or a part of another run.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;
use std::ops::Range;

use anyhow::{Result, bail};
use rustc_hash::FxBuildHasher;

use crate::files::Candidate;
use crate::parsed::{EPOCH_LIKE_NS, Parsed};
use crate::rank_names::{is_replica, named_rank};

/// How far apart the ranks of one run may seem to have been recorded.
const SLACK_NS: i64 = 60_000_000_000;
const MOST_NAMED: usize = 4;

/// What one file holds of one process.
#[derive(Clone)]
pub struct Recording<'a> {
    file: &'a Candidate,
    /// Its rank, by the file's content or else its name.
    pub told: Option<i32>,
    named: Option<i32>,
    is_alone_in_file: bool,
    tool: &'static str,
    host: Option<String>,
    pid: u32,
    world_size: Option<u32>,
    has_device: bool,
    /// `None` if its times count from its own start.
    times: Option<Range<i64>>,
    /// The first and the last of each.
    steps: Option<(u32, u32)>,
    span_ids: Option<(i64, i64)>,
    call_ids: Option<(i64, i64)>,
    fingerprint: u64,
}

impl<'a> Recording<'a> {
    /// One for each of the parsed file's processes.
    pub fn all_of(file: &'a Candidate, parsed: &Parsed) -> Vec<Self> {
        let (clock, names) = (parsed.clock(), parsed.names.fingerprint());
        let is_alone_in_file = parsed.processes.len() == 1;
        let named = named_rank(file).filter(|_| is_alone_in_file);
        // XLA names a file for its host, and counts its times from the start.
        let is_xla = parsed.tool == "xla";
        let stem = file.path.file_stem().filter(|_| is_xla);
        let all = parsed.processes.iter().map(|process| {
            let (mut steps, told) = (process.steps.keys().copied(), process.rank.or(named));
            let times = clock.extent(process).filter(|_| !is_xla);
            Self {
                file,
                told,
                named,
                is_alone_in_file,
                tool: parsed.tool,
                host: (process.host.clone()).or(stem.map(|it| it.to_string_lossy().into())),
                pid: process.pid(),
                world_size: process.world_size,
                has_device: process.has_work || !process.launchers.is_empty(),
                times: times.map(|(start_ns, end_ns)| start_ns..end_ns),
                steps: steps.clone().next().zip(steps.next_back()),
                span_ids: process.span_ids.0,
                call_ids: process.call_ids.0,
                fingerprint: FxBuildHasher.hash_one((names, process.checksum, process.pid(), told)),
            }
        });
        all.collect()
    }

    fn process(&self) -> impl Ord + use<'_> {
        (self.tool, &self.host, self.pid, self.told)
    }

    fn start_ns(&self) -> i64 {
        self.times.as_ref().map_or(0, |it| it.start)
    }

    /// `None` unless both have steps.
    fn steps_rise(&self, earlier: &Self) -> Option<bool> {
        Some(self.steps?.0 > earlier.steps?.1)
    }

    /// Whether it is a later cycle of the same process. In a container each run has the same pid,
    /// but it numbers its steps and its operators afresh.
    fn continues(&self, earlier: &Self) -> bool {
        let times = earlier.times.as_ref().zip(self.times.as_ref());
        let steps_rise = self.steps_rise(earlier);
        let ids = (earlier.span_ids.zip(self.span_ids)).or(earlier.call_ids.zip(self.call_ids));
        let gap_ns = times.map(|(a, b)| b.start - a.end).filter(|&ns| ns >= 0);
        gap_ns.is_some_and(|gap_ns| match ids.map(|(a, b)| b.0 > a.1) {
            Some(true) => true,
            // A run that resumes from a checkpoint counts its steps on too.
            Some(false) => steps_rise == Some(true) && gap_ns < SLACK_NS,
            None => steps_rise != Some(false),
        })
    }

    fn overlaps(&self, other: &Self, slack_ns: i64) -> Option<bool> {
        let (a, b) = self.times.as_ref().zip(other.times.as_ref())?;
        Some(a.start - slack_ns <= b.end && b.start - slack_ns <= a.end)
    }

    /// Whether two processes cannot be of one run.
    fn rules_out(&self, other: &Self) -> bool {
        let sizes = self.world_size.zip(other.world_size);
        let is_one_host = self.times.is_none() && self.host == other.host;
        !std::ptr::eq(self.file, other.file)
            && (self.tool != other.tool
                || sizes.is_some_and(|(a, b)| a != b)
                || (self.told == other.told && (self.told.is_some() || is_one_host)))
    }

    /// Whether two processes may have run at the same time.
    fn is_near(&self, other: &Self) -> bool {
        // The user's own choice of ranks overrules the hosts' clocks.
        let is_chosen = |it: &Self| it.file.is_named && it.told.is_some();
        if is_chosen(self) && is_chosen(other) {
            return true;
        }
        if let Some((a, b)) = folder_time_ns(self.file).zip(folder_time_ns(other.file)) {
            return a.abs_diff(b) <= SLACK_NS as u64;
        }
        let is_dated = self.start_ns().min(other.start_ns()) > EPOCH_LIKE_NS;
        let overlap = match self.told.or(other.told).is_none() && self.host == other.host {
            true => self.overlaps(other, 0),
            false => self.overlaps(other, SLACK_NS).filter(|_| is_dated),
        };
        std::ptr::eq(self.file, other.file) || overlap.unwrap_or(true)
    }
}

/// XLA's folders are named like `2025_03_09_10_05_59`. Months are taken to be of one length.
fn folder_time_ns(file: &Candidate) -> Option<i64> {
    let name = file.path.parent()?.file_name()?.to_str()?;
    let numbers: Option<Vec<_>> = name.split('_').map(|it| it.parse().ok()).collect();
    let numbers: [u16; 6] = numbers?.try_into().ok()?;
    let places = numbers.into_iter().zip([0, 12, 31, 24, 60, 60]);
    let seconds = places.fold(0, |sum, (number, base)| sum * base + i64::from(number));
    Some(seconds.wrapping_mul(1_000_000_000))
}

/// Lets a server's replica give up a rank that another replica has.
pub fn settle_replicas(found: &mut [Recording], earlier: &[Recording]) {
    for it in found.iter_mut().filter(|it| is_replica(it.file)) {
        let is_rival = |other: &Recording| {
            other.told == it.told && other.pid != it.pid && it.overlaps(other, 0) == Some(true)
        };
        it.told = it.told.filter(|_| !earlier.iter().any(is_rival));
    }
}

/// The earlier file that has the same events as the one that `found` is of.
pub fn original<'a>(found: &[Recording], earlier: &[Recording<'a>]) -> Option<&'a Candidate> {
    let twin = |it: &Recording| earlier.iter().find(|e| e.fingerprint == it.fingerprint);
    let twins: Option<Vec<_>> = found.iter().map(twin).collect();
    Some(twins?.first()?.file)
}

/// The cycles of one process, and as one recording, all of their time.
struct Process<'a> {
    cycles: Vec<usize>,
    whole: Recording<'a>,
}

/// The rank of each recording, or `None` if it is left out. Fails unless they are of one run.
pub fn ranks(all: &[Recording], warn: &dyn Fn(&str)) -> Result<Vec<Option<i32>>> {
    let mut processes = processes(all, kept(all, warn));
    let runs = runs(&processes);
    if runs.len() > 1 {
        let files = |run: &Vec<&Process>| {
            let cycles = run.iter().flat_map(|it| &it.cycles);
            cycles.map(|&it| &all[it]).collect()
        };
        bail!("{}", describe(&Vec::from_iter(runs.iter().map(files))));
    }
    let mut pairs = processes.iter().flat_map(|it| it.cycles.windows(2));
    let restarts = |it: &&[usize]| all[it[1]].steps_rise(&all[it[0]]) == Some(false);
    if let Some(&[earlier, later]) = pairs.find(restarts) {
        warn(&format!(
            "{:?} and {:?} are two profiles of one process, and were joined; the later one's steps \
             count on. To compare them, give both to `systrace diff`",
            all[earlier].file.name, all[later].file.name
        ));
    }
    processes.sort_by_key(|it| it.cycles[0]);
    let taken = BTreeSet::from_iter(all.iter().flat_map(|it| [it.told, it.named]).flatten());
    let mut free = (0..).filter(|rank| !taken.contains(rank));
    let mut ranks = vec![None; all.len()];
    for process in &processes {
        let rank = process.whole.told.or_else(|| free.next());
        process.cycles.iter().for_each(|&it| ranks[it] = rank);
    }
    let is_apart = |it: &Process| !std::ptr::eq(it.whole.file, processes[0].whole.file);
    if let Some(first) = processes.iter().find(|it| it.whole.told.is_none())
        && processes.iter().any(is_apart)
    {
        warn(&format!(
            "files that do not tell their rank were numbered in order: {:?} is {}",
            first.whole.file.path,
            ranks[first.cycles[0]].unwrap_or(0)
        ));
    }
    Ok(ranks)
}

/// The places of those that are neither a front end, nor in a merge and in their own file too.
fn kept(all: &[Recording], warn: &dyn Fn(&str)) -> Vec<usize> {
    let has_workers = all.iter().any(|it| it.has_device);
    let mut left_out = BTreeMap::new();
    let is_kept = |&place: &usize| {
        let it = &all[place];
        let is_same = |other: &Recording| {
            other.is_alone_in_file
                && (other.tool, other.pid) == (it.tool, it.pid)
                && it.overlaps(other, 0) == Some(true)
        };
        let reason = if !it.is_alone_in_file && all.iter().any(is_same) {
            "it merges ranks that have files of their own, which were read instead"
        } else if has_workers && !it.has_device && it.told.is_none() {
            "it has no rank and no device, like a server's front end; name it alone to see it"
        } else {
            return true;
        };
        left_out.insert(&it.file.name, reason);
        false
    };
    let kept = (0..all.len()).filter(is_kept).collect();
    for (name, reason) in left_out {
        warn(&format!("left out {name:?}: {reason}"));
    }
    kept
}

/// In order of time.
fn processes<'a>(all: &[Recording<'a>], mut kept: Vec<usize>) -> Vec<Process<'a>> {
    kept.sort_by_key(|&it| (all[it].process(), all[it].start_ns()));
    let is_one =
        |&a: &usize, &b: &usize| all[a].process() == all[b].process() && all[b].continues(&all[a]);
    let processes = kept.chunk_by(is_one).map(|cycles| {
        let (mut whole, last) = (all[cycles[0]].clone(), &all[cycles[cycles.len() - 1]]);
        whole.times = (whole.times.zip(last.times.clone())).map(|(a, b)| a.start..b.end);
        let cycles = cycles.to_vec();
        Process { cycles, whole }
    });
    let mut processes: Vec<_> = processes.collect();
    processes.sort_by_key(|it| (it.whole.start_ns(), it.cycles[0]));
    processes
}

fn runs<'a>(processes: &'a [Process<'a>]) -> Vec<Vec<&'a Process<'a>>> {
    let mut runs = Vec::<Vec<&Process>>::new();
    for process in processes {
        let fits = |run: &&mut Vec<&Process>| {
            let mut others = run.iter().map(|it| &it.whole);
            !others.clone().any(|it| it.rules_out(&process.whole))
                && others.any(|it| it.is_near(&process.whole))
        };
        match runs.iter_mut().rfind(fits) {
            Some(run) => run.push(process),
            None => runs.push(vec![process]),
        }
    }
    runs
}

fn describe(runs: &[Vec<&Recording>]) -> String {
    let more = |count: usize| match count.saturating_sub(MOST_NAMED) {
        0 => String::new(),
        more => format!("\n  and {more} more"),
    };
    let lines = runs.iter().take(MOST_NAMED).zip(1..).map(|(run, number)| {
        let later = match (run[0].start_ns() - runs[0][0].start_ns()) / 1_000_000_000 {
            seconds @ 1.. if runs[0][0].start_ns() > EPOCH_LIKE_NS => {
                format!(", {seconds} s later")
            }
            _ => String::new(),
        };
        let files = run.iter().take(MOST_NAMED).map(|it| {
            let rank = it.told.map_or(String::new(), |it| format!(" (rank {it})"));
            format!("\n    {:?}{rank}", it.file.path)
        });
        let (files, more) = (files.collect::<String>(), more(run.len()));
        format!(
            "\n  run {number}{later}:{files}{}",
            more.replace('\n', "\n  ")
        )
    });
    format!(
        "these files are of {} different runs, which must not be averaged as ranks. Give the file \
         or the folder of one run, or list its files: `systrace import FILE... -o TRACE`. \
         `systrace diff A B` compares two.{}{}",
        runs.len(),
        lines.collect::<String>(),
        more(runs.len())
    )
}
