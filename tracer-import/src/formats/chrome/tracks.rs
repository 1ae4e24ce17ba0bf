//! What an event's `pid` and `tid` stand for, as far as the file's metadata tells.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::json::{Event, Value};
use crate::parsed::Slot;
use crate::rank_names::MergedRank;

/// Above any id that Linux gives out.
const FIRST_MADE_UP_ID: i64 = 5_000_000;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Place {
    #[default]
    Unknown,
    XlaHost,
    XlaGpu(u32),
    XlaTpu(u32),
    /// Named like a device, but none.
    XlaOther,
}

/// What a row of one of XLA's devices shows.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Line {
    #[default]
    Other,
    Ops,
    Steps,
}

#[derive(Clone, Copy, Default)]
pub struct Track {
    pub pid: i64,
    pub tid: i64,
    pub place: Place,
    pub line: Line,
    /// The pid that it had in its own file, if this one is a merge.
    pub own_pid: i64,
    pub slot: Slot,
    /// The id of the thread or stream that it shows.
    pub own_id: i64,
    /// Whether its name gave that id.
    pub is_named: bool,
}

/// What the metadata events say.
#[derive(Default)]
struct Directory {
    places: FxHashMap<i64, Place>,
    /// In systrace's export.
    ranks: FxHashMap<i64, i32>,
    own_ids: FxHashMap<(i64, i64), i64>,
    lines: FxHashMap<(i64, i64), Line>,
    words: FxHashMap<Vec<u8>, i64>,
    /// For the words that a merge has for pids.
    merged: FxHashMap<i64, (MergedRank, Option<i64>)>,
}

#[derive(Default)]
pub struct Tracks {
    directory: Directory,
    /// Whether the file is systrace's export, whose tracks are named for what they show.
    pub is_export: bool,
    /// The rank of each slot of an export.
    pub ranks: Vec<i32>,
    /// The same for a merge.
    pub merged_ranks: Vec<MergedRank>,
    /// Whether metadata came after events that it bears on.
    pub was_told_late: bool,
    known: FxHashMap<(i64, i64), Track>,
    seen_pids: FxHashSet<i64>,
}

impl Tracks {
    pub fn for_second_pass(self) -> Self {
        Self {
            directory: self.directory,
            is_export: self.is_export,
            ..Self::default()
        }
    }

    #[inline]
    pub fn of(&mut self, event: &Event<'_>) -> Track {
        let key = (self.number(event.pid), self.number(event.tid));
        let known = self.known.get(&key).copied();
        known.unwrap_or_else(|| self.add(key))
    }

    pub fn place_of(&mut self, event: &Event<'_>) -> Place {
        let pid = self.number(event.pid);
        self.directory.places.get(&pid).copied().unwrap_or_default()
    }

    pub fn slot(&mut self, rank: i32) -> Slot {
        slot_of(rank, &mut self.ranks)
    }

    pub fn describe(&mut self, event: &Event<'_>) {
        let (pid, tid) = (self.number(event.pid), self.number(event.tid));
        let (name, _) = event.args.name.text();
        let directory = &mut self.directory;
        match event.name.bare() {
            b"process_name" => {
                let mut is_new = false;
                if let Some(place) = xla_place(&name) {
                    is_new = directory.places.insert(pid, place).is_none();
                } else if let Some(rank) = number_after(&name, "rank ").filter(|_| self.is_export) {
                    is_new = directory.ranks.insert(pid, rank).is_none();
                }
                self.was_told_late |= is_new && self.seen_pids.contains(&pid);
            }
            b"thread_name" => {
                let prefix = if self.is_export {
                    "thread "
                } else {
                    "Stream #"
                };
                if let Some(id) = number_after(&name, prefix) {
                    let is_new = directory.own_ids.insert((pid, tid), id).is_none();
                    self.was_told_late |= is_new && self.known.contains_key(&(pid, tid));
                } else if let Some(line) = xla_line(&name) {
                    let is_new = directory.lines.insert((pid, tid), line).is_none();
                    self.was_told_late |= is_new && self.known.contains_key(&(pid, tid));
                }
            }
            _ => {}
        }
    }

    fn add(&mut self, (pid, tid): (i64, i64)) -> Track {
        let rank = self.directory.ranks.get(&pid).copied();
        let own_id = self.directory.own_ids.get(&(pid, tid)).copied();
        let line = self.directory.lines.get(&(pid, tid)).copied();
        let merged = self.directory.merged.get(&pid).copied();
        let in_merge = merged.map(|(rank, _)| slot_of(rank, &mut self.merged_ranks));
        let track = Track {
            pid,
            tid,
            place: self.directory.places.get(&pid).copied().unwrap_or_default(),
            line: line.unwrap_or_default(),
            own_pid: merged.and_then(|it| it.1).unwrap_or(pid),
            slot: rank.map(|rank| self.slot(rank)).or(in_merge).unwrap_or(0),
            own_id: own_id.unwrap_or(tid),
            is_named: own_id.is_some(),
        };
        self.seen_pids.insert(pid);
        self.known.insert((pid, tid), track);
        track
    }

    /// An id may be a number, a number in quotes, `stream 7`, or any other word.
    #[inline]
    fn number(&mut self, id: Value<'_>) -> i64 {
        let stream = || Value(id.bare().strip_prefix(b"stream ")?).integer();
        let known = || self.directory.words.get(id.bare()).copied();
        let number = id.integer().or_else(stream).or_else(known);
        number.unwrap_or_else(|| self.directory.add_word(id))
    }
}

impl Directory {
    fn add_word(&mut self, id: Value<'_>) -> i64 {
        let number = FIRST_MADE_UP_ID + self.words.len() as i64;
        self.words.insert(id.bare().to_vec(), number);
        let (word, _) = id.text();
        if let Some(rank) = MergedRank::of(&word) {
            let own = word.rsplit([' ', ']', ':']).next();
            self.merged
                .insert(number, (rank, own.and_then(|it| it.parse().ok())));
        }
        number
    }
}

fn slot_of<T: PartialEq>(owner: T, owners: &mut Vec<T>) -> Slot {
    let known = owners.iter().position(|known| *known == owner);
    known.unwrap_or_else(|| {
        owners.push(owner);
        owners.len() - 1
    }) as Slot
}

fn xla_line(thread: &str) -> Option<Line> {
    match thread {
        "XLA Ops" | "Sparse Core Ops" => Some(Line::Ops),
        "Steps" => Some(Line::Steps),
        _ => None,
    }
}

fn xla_place(process: &str) -> Option<Place> {
    if let Some((_, device)) = process.split_once("/device:") {
        // A pluggable device has streams, as a GPU has.
        let (kind, number) = device.split_once(':').unwrap_or_default();
        Some(match number_after(number, "") {
            Some(number) if kind.starts_with("TPU") => Place::XlaTpu(number),
            Some(number) => Place::XlaGpu(number),
            None => Place::XlaOther,
        })
    } else {
        process.contains("/host:").then_some(Place::XlaHost)
    }
}

fn number_after<T: std::str::FromStr>(text: &str, prefix: &str) -> Option<T> {
    let rest = text.strip_prefix(prefix)?;
    let mut words = rest.split(|c: char| !c.is_ascii_digit() && c != '-');
    words.next()?.parse().ok()
}
