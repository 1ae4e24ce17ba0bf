//! Gives each thread, stream and extra lane a named track.
//!
//! A track keeps the job's own pid and tid where it can. Devices, steps, extra lanes, and ranks on
//! different hosts that share a pid get numbers that no Linux process has.

use std::collections::hash_map::Entry;
use std::io;

use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Deserialize;

use super::events::Events;
use super::lanes::Lanes;
use super::slices::{Place, Slice};
use crate::engine::Engine;

/// Above the kernel's `PID_MAX_LIMIT`.
const FIRST_MADE_UP_ID: i64 = 5_000_000;

#[derive(Clone, Copy, Debug)]
pub(super) struct Track {
    pub(super) pid: i64,
    pub(super) tid: i64,
}

/// What a viewer shows as a process.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Group {
    Process(i64),
    Device(i64),
}

#[derive(Deserialize)]
struct Named {
    rank: i32,
    id: i64,
    name: String,
}

pub(super) struct Tracks {
    places: FxHashMap<(i32, Place), (Lanes, FxHashMap<usize, Track>)>,
    directory: Directory,
}

/// Hands out ids and names.
struct Directory {
    processes: Vec<Named>,
    devices: Vec<Named>,
    pids: FxHashMap<(i32, Group), i64>,
    /// Each tid with its pid, and each pid with `None`.
    taken: FxHashSet<(Option<i64>, i64)>,
    next_made_up: i64,
}

impl Tracks {
    pub(super) fn new(engine: &Engine) -> Result<Self> {
        let directory = Directory {
            processes: engine.fetch(
                "SELECT rank, pid AS id, command AS name FROM processes ORDER BY start_ns",
            )?,
            devices: engine.fetch("SELECT rank, device AS id, name FROM devices")?,
            pids: FxHashMap::default(),
            taken: FxHashSet::default(),
            next_made_up: FIRST_MADE_UP_ID,
        };
        Ok(Self {
            places: FxHashMap::default(),
            directory,
        })
    }

    /// The track for `slice`, which is announced in `events` if it is new.
    pub(super) fn place(
        &mut self,
        rank: i32,
        slice: &Slice<'_>,
        events: &mut Events<'_>,
    ) -> io::Result<Track> {
        let (lanes, tracks) = self.places.entry((rank, slice.place)).or_default();
        let lane = lanes.place(slice.start_ns, slice.end_ns, slice.role);
        Ok(match tracks.entry(lane) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => {
                *new.insert(self.directory.add(rank, slice.place, lane, events)?)
            }
        })
    }
}

impl Directory {
    fn add(
        &mut self,
        rank: i32,
        place: Place,
        lane: usize,
        events: &mut Events<'_>,
    ) -> io::Result<Track> {
        let (group, own_id, mut name) = match place {
            Place::Steps => {
                let first = self.processes.iter().find(|process| process.rank == rank);
                let group = Group::Process(first.map_or(0, |process| process.id));
                (group, 0, "steps".to_owned())
            }
            Place::Thread { pid, tid } => (Group::Process(pid), tid, format!("thread {tid}")),
            Place::Stream { device, stream } => {
                (Group::Device(device), stream, format!("stream {stream}"))
            }
        };
        if lane > 0 {
            name += &format!(" (overlap {lane})");
        }
        let pid = self.pid(rank, group, events)?;
        let tid = self.claim(Some(pid), if lane == 0 { own_id } else { 0 });
        let track = Track { pid, tid };
        events.metadata(track, "thread_name", "name", name.into())?;
        events.metadata(track, "thread_sort_index", "sort_index", own_id.into())?;
        Ok(track)
    }

    fn pid(&mut self, rank: i32, group: Group, events: &mut Events<'_>) -> io::Result<i64> {
        if let Some(&pid) = self.pids.get(&(rank, group)) {
            return Ok(pid);
        }
        let name_in = |list: &[Named], id| {
            let found = list.iter().find(|n| (n.rank, n.id) == (rank, id));
            found.map_or(String::new(), |found| format!(": {}", found.name))
        };
        let (own_id, label, name) = match group {
            Group::Process(pid) => (pid, "CPU".to_owned(), name_in(&self.processes, pid)),
            Group::Device(id) => (0, format!("GPU {id}"), name_in(&self.devices, id)),
        };
        let name = format!("rank {rank} {label}{name}");
        let pid = self.claim(None, own_id);
        self.pids.insert((rank, group), pid);
        let track = Track { pid, tid: 0 };
        let order = i64::from(rank) * 2 + i64::from(matches!(group, Group::Device(_)));
        events.metadata(track, "process_name", "name", name.into())?;
        events.metadata(track, "process_labels", "labels", label.into())?;
        events.metadata(track, "process_sort_index", "sort_index", order.into())?;
        Ok(pid)
    }

    /// `wanted` if it is free within `pid`, or else a made-up id. Viewers give 0 a special meaning.
    fn claim(&mut self, pid: Option<i64>, wanted: i64) -> i64 {
        if (1..FIRST_MADE_UP_ID).contains(&wanted) && self.taken.insert((pid, wanted)) {
            return wanted;
        }
        self.next_made_up += 1;
        self.next_made_up - 1
    }
}
