//! Gives each thread, stream and extra lane a named track.
//!
//! A track keeps the job's own pid and tid where it can. Devices, steps, extra lanes, and ranks on
//! different hosts that share a pid get numbers that no Linux process has.

use std::collections::hash_map::Entry;
use std::io;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::lanes::Lanes;
use crate::recent::Recent;
use crate::slices::{Place, Role, Slice};
use crate::timeline::{Named, Timeline};
use crate::writer::{Track, Writer};

/// Above the kernel's `PID_MAX_LIMIT`.
const FIRST_MADE_UP_ID: i64 = 5_000_000;

/// What a viewer shows as a process.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Group {
    Process(i64),
    Device(i64),
}

pub(crate) struct Tracks<'a> {
    /// Of the rank in hand.
    places: FxHashMap<Place, (Lanes, FxHashMap<usize, Track>)>,
    /// Where the latest spans are, if the rank has allocations.
    spans: Option<Recent<Place>>,
    directory: Directory<'a>,
}

/// Hands out ids and names.
struct Directory<'a> {
    processes: &'a [Named],
    devices: &'a [Named],
    pids: FxHashMap<(i32, Group), i64>,
    /// Each tid with its pid, and each pid with `None`.
    taken: FxHashSet<(Option<i64>, i64)>,
    next_made_up: i64,
}

impl<'a> Tracks<'a> {
    pub(crate) fn new(timeline: &'a Timeline) -> Self {
        let directory = Directory {
            processes: &timeline.processes,
            devices: &timeline.devices,
            pids: FxHashMap::default(),
            taken: FxHashSet::default(),
            next_made_up: FIRST_MADE_UP_ID,
        };
        Self {
            places: FxHashMap::default(),
            spans: None,
            directory,
        }
    }

    pub(crate) fn begin_rank(&mut self, has_allocations: bool) {
        self.places = FxHashMap::default();
        self.spans = has_allocations.then(Recent::default);
    }

    /// The track for `slice`, which is announced to `writer` if it is new.
    pub(crate) fn place(
        &mut self,
        rank: i32,
        slice: &Slice<'_>,
        writer: &mut dyn Writer,
    ) -> io::Result<Track> {
        if let (Some(spans), Role::Span { id }) = (&mut self.spans, slice.role) {
            spans.insert(id, slice.place);
        }
        let (lanes, _) = self.places.entry(slice.place).or_default();
        let lane = lanes.place(slice.start_ns, slice.end_ns, slice.role);
        self.track(rank, slice.place, lane, writer)
    }

    /// The thread that runs the span `op_id` now. Without one, a track that holds no spans.
    pub(crate) fn of_allocation(
        &mut self,
        rank: i32,
        op_id: Option<i64>,
        writer: &mut dyn Writer,
    ) -> io::Result<Track> {
        let found = op_id.and_then(|id| {
            let holds = |place: &&Place| self.places[place].0.holds(id);
            match self.spans.as_ref()?.get(id) {
                Some(place) => Some(place).filter(holds).copied(),
                None => self.places.keys().find(holds).copied(),
            }
        });
        self.track(rank, found.unwrap_or(Place::Memory), 0, writer)
    }

    /// The pid under which a device shows, or the host.
    pub(crate) fn pid_of(
        &mut self,
        rank: i32,
        device: Option<i64>,
        writer: &mut dyn Writer,
    ) -> io::Result<i64> {
        let group = device.map_or_else(|| self.directory.host(rank), Group::Device);
        self.directory.pid(rank, group, writer)
    }

    fn track(
        &mut self,
        rank: i32,
        place: Place,
        lane: usize,
        writer: &mut dyn Writer,
    ) -> io::Result<Track> {
        let (_, tracks) = self.places.entry(place).or_default();
        Ok(match tracks.entry(lane) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => *new.insert(self.directory.add(rank, place, lane, writer)?),
        })
    }
}

impl Directory<'_> {
    fn host(&self, rank: i32) -> Group {
        let first = self.processes.iter().find(|process| process.rank == rank);
        Group::Process(first.map_or(0, |process| process.id))
    }

    fn add(
        &mut self,
        rank: i32,
        place: Place,
        lane: usize,
        writer: &mut dyn Writer,
    ) -> io::Result<Track> {
        let (group, own_id, mut name) = match place {
            Place::Steps => (self.host(rank), 0, "steps".to_owned()),
            Place::Memory => (self.host(rank), 0, "memory".to_owned()),
            Place::Thread { pid, tid } => (Group::Process(pid), tid, format!("thread {tid}")),
            Place::Stream { device, stream } => {
                (Group::Device(device), stream, format!("stream {stream}"))
            }
        };
        if lane > 0 {
            name += &format!(" (overlap {lane})");
        }
        let pid = self.pid(rank, group, writer)?;
        let tid = self.claim(Some(pid), if lane == 0 { own_id } else { 0 });
        let track = Track { pid, tid };
        writer.thread(track, &name, own_id)?;
        Ok(track)
    }

    fn pid(&mut self, rank: i32, group: Group, writer: &mut dyn Writer) -> io::Result<i64> {
        if let Some(&pid) = self.pids.get(&(rank, group)) {
            return Ok(pid);
        }
        let name_in = |list: &[Named], id| {
            let found = list.iter().find(|n| (n.rank, n.id) == (rank, id));
            found.map_or(String::new(), |found| format!(": {}", found.name))
        };
        let (own_id, label, name) = match group {
            Group::Process(pid) => (pid, "CPU".to_owned(), name_in(self.processes, pid)),
            Group::Device(id) => (0, format!("GPU {id}"), name_in(self.devices, id)),
        };
        let name = format!("rank {rank} {label}{name}");
        let pid = self.claim(None, own_id);
        self.pids.insert((rank, group), pid);
        let order = i64::from(rank) * 2 + i64::from(matches!(group, Group::Device(_)));
        writer.process(pid, &name, &label, order)?;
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
