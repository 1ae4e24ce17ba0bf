//! The ranks that the names of files and of merged processes tell.

use std::fs;
use std::path::Path;

use crate::files::Candidate;

pub fn named_rank(file: &Candidate) -> Option<i32> {
    let by_ascend = || ascend_rank(&file.path);
    // SGLang's spelling. Others put the size of the group in a name, as `tp8`.
    let by_server = || number_in(&file.name, "tp").filter(|_| file.name.contains("-TP-"));
    number_in(&file.name, "rank")
        .or_else(by_ascend)
        .or_else(by_server)
}

/// Whether its name says that it is of a server's later replica or stage, whose ranks count afresh.
pub fn is_replica(file: &Candidate) -> bool {
    ["dp", "pp"]
        .iter()
        .any(|axis| number_in(&file.name, axis) > Some(0))
}

/// The last `rank3`, `rank-3`, `rank_3` or `rank=3`, if `word` is `rank`.
fn number_in(name: &str, word: &str) -> Option<i32> {
    let name = name.to_ascii_lowercase();
    name.rmatch_indices(word).find_map(|(at, word)| {
        let rest = name[at + word.len()..].trim_start_matches(['-', '_', '=', ' ']);
        let is_word = !name[..at].ends_with(char::is_alphabetic);
        let digits = rest.split(|c: char| !c.is_ascii_digit()).next()?;
        digits.parse().ok().filter(|_| is_word)
    })
}

/// Ascend writes `profiler_info_RANK.json` above the folder of its trace.
fn ascend_rank(path: &Path) -> Option<i32> {
    let folder = path.parent()?;
    let run = folder
        .parent()
        .filter(|_| folder.ends_with("ASCEND_PROFILER_OUTPUT"))?;
    fs::read_dir(run.join(".")).ok()?.find_map(|entry| {
        let name = entry.ok()?.file_name().into_string().ok()?;
        let rank = name.strip_prefix("profiler_info_")?.strip_suffix(".json")?;
        rank.parse().ok()
    })
}

/// Where in the job a tool that merged ranks' files says a process was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct MergedRank {
    replica: i32,
    stage: i32,
    rank: i32,
}

impl MergedRank {
    /// From a pid such as SGLang's `[TP01-DP00] 4202`, or `rank 1: 4202`.
    pub fn of(pid: &str) -> Option<Self> {
        let label = pid.strip_prefix('[').and_then(|it| it.split_once(']'));
        let part = |axis| {
            let mut parts = label?.0.split('-');
            parts.find_map(|part| part.strip_prefix(axis)?.parse().ok())
        };
        Some(Self {
            replica: part("DP").unwrap_or(0),
            stage: part("PP").unwrap_or(0),
            rank: part("TP").or_else(|| number_in(pid, "rank"))?,
        })
    }

    /// Each keeps its own number, unless two have the same.
    pub fn ranks(all: &[Self]) -> Vec<i32> {
        let mut sorted = all.to_vec();
        sorted.sort_by_key(|it| it.rank);
        let is_distinct = sorted.windows(2).all(|it| it[0].rank != it[1].rank);
        sorted.sort();
        let rank = |own: &Self| match is_distinct {
            true => own.rank,
            false => sorted.partition_point(|it| it < own) as i32,
        };
        all.iter().map(rank).collect()
    }
}
