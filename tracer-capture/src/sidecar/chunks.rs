//! Reads the threads' chunks as one stream in order of time. The job can write anything to them.

use std::cmp::Reverse;
use std::collections::hash_map::Entry;
use std::collections::{BinaryHeap, VecDeque};

use rustc_hash::FxHashMap;
use tracer_common::sidecar::ops::{CHUNK_WORDS, CHUNKS, Head, Owner, Pool, kind};
use tracer_store::event::Tid;

use super::ticks::{Reading, Timeline};

const BATCH_RECORDS: usize = 1 << 15;
/// A record from further in the future than this is nonsense, and would hold up its thread.
const FUTURE_NS: i64 = 60_000_000_000;

/// Where the records go. Times are by `CLOCK_MONOTONIC`.
pub trait Records {
    /// What the thread has open may have ended unseen.
    fn gap(&mut self, tid: Tid, time_ns: i64);
    fn record(&mut self, tid: Tid, time_ns: i64, head: Head, body: &[u64]);
    fn malformed(&mut self);
}

/// The chunks of one thread, and then of each that has taken its place.
#[derive(Default)]
struct Lane {
    /// Oldest first. The first one's owner is kept up with what has been read.
    chunks: VecDeque<(u16, Owner)>,
    /// In the first. Zero until that has been begun.
    position: usize,
    /// A thread's times never go back, even where the cores' counters differ a little.
    latest_ns: i64,
}

/// Which chunk is where is kept here, out of the job's reach.
struct Stock {
    /// Offered and not yet taken, in order.
    offered: VecDeque<u16>,
    taken: u64,
}

impl Stock {
    fn offer(&mut self, pool: &Pool, index: u16) {
        pool.offer(self.taken + self.offered.len() as u64, index);
        self.offered.push_back(index);
    }

    fn take_back(&mut self, pool: &Pool, lane: &mut Lane) {
        if let Some((index, _)) = lane.chunks.pop_front() {
            pool.chunk(index).clear();
            self.offer(pool, index);
        }
        lane.position = 0;
    }
}

pub struct Reader {
    stock: Stock,
    /// Taken by a thread that has not yet said which it is.
    unowned: Vec<u16>,
    lanes: FxHashMap<u32, Lane>,
    timeline: Timeline,
    body: Vec<u64>,
}

impl Reader {
    /// `pool` must be all zeros.
    pub fn new(pool: &Pool, now: Reading) -> Self {
        let mut stock = Stock {
            offered: VecDeque::new(),
            taken: 0,
        };
        (0..CHUNKS as u16).for_each(|index| stock.offer(pool, index));
        Self {
            stock,
            unowned: Vec::new(),
            lanes: FxHashMap::default(),
            timeline: Timeline::new(now),
            body: Vec::new(),
        }
    }

    pub fn is_waiting(&mut self, pool: &Pool) -> bool {
        self.find_owners(pool);
        let mut lanes = self.lanes.values_mut();
        lanes.any(|lane| lane.peek(pool, &mut self.stock).is_some())
    }

    /// Hands over the records from before `until_ns`. If there are too many for one call, returns
    /// the time that it has reached.
    pub fn read(
        &mut self,
        pool: &Pool,
        (now, until_ns): (Reading, i64),
        out: &mut impl Records,
    ) -> Option<i64> {
        self.timeline.add(now);
        self.find_owners(pool);
        let mut due = BinaryHeap::new();
        self.lanes.retain(|&number, lane| {
            let head = lane.peek(pool, &mut self.stock);
            due.extend(head.map(|it| Reverse((it.ticks_near(now.ticks), number))));
            !lane.chunks.is_empty()
        });

        let mut count = 0;
        while let Some(Reverse((_, number))) = due.pop() {
            let turn_ends = due.peek().map_or(u64::MAX, |next| next.0.0);
            let Entry::Occupied(mut entry) = self.lanes.entry(number) else {
                continue;
            };
            let lane = entry.get_mut();
            while let Some(head) = lane.peek(pool, &mut self.stock) {
                let ticks = head.ticks_near(now.ticks);
                if ticks > turn_ends {
                    due.push(Reverse((ticks, number)));
                    break;
                }
                let time_ns = self.timeline.ns(ticks).max(lane.latest_ns);
                let is_sane = (1..now.ns.saturating_add(FUTURE_NS)).contains(&time_ns);
                if is_sane && time_ns >= until_ns {
                    break;
                }
                if count == BATCH_RECORDS {
                    return Some(time_ns.min(until_ns));
                }
                count += 1;
                let (index, owner) = &mut lane.chunks[0];
                let body = pool.chunk(*index).body(lane.position, head);
                let Some(body) = body.filter(|_| is_sane) else {
                    out.malformed();
                    lane.position = CHUNK_WORDS;
                    continue;
                };
                let tid = Tid(owner.tid);
                if !std::mem::replace(&mut owner.continues, true) {
                    out.gap(tid, time_ns);
                }
                self.body.clear();
                self.body.extend(body);
                lane.latest_ns = time_ns;
                lane.position += 1 + self.body.len();
                match (head.kind(), &self.body[..]) {
                    (kind::FAREWELL, &[heir]) => {
                        owner.tid = heir as u32;
                        out.gap(Tid(owner.tid), time_ns);
                    }
                    (kind::FAREWELL, _) => lane.position = CHUNK_WORDS,
                    _ => out.record(tid, time_ns, head, &self.body),
                }
            }
        }
        None
    }

    fn find_owners(&mut self, pool: &Pool) {
        let Stock { offered, taken } = &mut self.stock;
        let count = pool.taken().saturating_sub(*taken);
        let count = count.min(offered.len() as u64);
        *taken += count;
        self.unowned.extend(offered.drain(..count as usize));
        self.unowned.retain(|&index| {
            let owner = pool.chunk(index).owner();
            if let Some(owner) = owner {
                let lane = self.lanes.entry(owner.lane).or_default();
                lane.chunks.push_back((index, owner));
            }
            owner.is_none()
        });
    }
}

impl Lane {
    /// The next record. A chunk is done with when it is full, or its lane has taken a later one.
    #[inline]
    fn peek(&mut self, pool: &Pool, stock: &mut Stock) -> Option<Head> {
        loop {
            self.position = self.position.max(1);
            let head = pool.chunk(self.chunks.front()?.0).head(self.position);
            if head.is_some() || self.chunks.len() == 1 && self.position < CHUNK_WORDS {
                return head;
            }
            stock.take_back(pool, self);
        }
    }
}

#[cfg(test)]
mod tests {
    use memmap2::MmapMut;
    use tracer_common::sidecar::ops::Writer;

    use super::*;

    const START: Reading = Reading { ticks: 0, ns: 0 };

    #[derive(Default)]
    struct Seen {
        records: Vec<(u32, i64, Vec<u64>)>,
        gaps: usize,
        malformed: usize,
    }

    impl Records for Seen {
        fn gap(&mut self, _: Tid, _: i64) {
            self.gaps += 1;
        }

        fn record(&mut self, tid: Tid, time_ns: i64, _: Head, body: &[u64]) {
            self.records.push((tid.0, time_ns, body.to_vec()));
        }

        fn malformed(&mut self) {
            self.malformed += 1;
        }
    }

    fn with_pool(test: impl FnOnce(&Pool, Reader)) {
        let mut memory = MmapMut::map_anon(size_of::<Pool>()).unwrap();
        // SAFETY: zeroed pages are a valid pool, and outlive the reference.
        let pool = unsafe { &*memory.as_mut_ptr().cast() };
        test(pool, Reader::new(pool, START));
    }

    fn at(ns: i64) -> (Reading, i64) {
        let ticks = ns as u64;
        (Reading { ticks, ns }, ns)
    }

    #[test]
    fn threads_that_come_and_go_give_every_record_in_order_through_reused_chunks() {
        with_pool(|pool, mut reader| {
            let mut random = fastrand::Rng::with_seed(1);
            let mut threads: Vec<_> = (1..=8).map(|tid| (tid, Writer::NEW)).collect();
            let (mut written, mut seen, mut next_tid) = (Vec::new(), Seen::default(), 9);
            for time_ns in 1..150_000 {
                let (tid, writer) = &mut threads[random.usize(..8)];
                let body: Vec<_> = (0..random.usize(..60)).map(|_| random.u64(..3)).collect();
                assert!(writer.has_room(2 + body.len()) || writer.renew(pool, *tid));
                writer.write(
                    Head::new(kind::OP, body.len(), time_ns as u64),
                    body.clone(),
                );
                written.push((*tid, time_ns, body));
                if random.u8(..32) == 0 {
                    (*tid, next_tid) = (next_tid, next_tid + 1);
                    let has_heir = random.bool() && writer.has_room(2);
                    let head = Head::new(kind::FAREWELL, has_heir.into(), time_ns as u64);
                    writer.write(head, [u64::from(*tid)]);
                    if !has_heir {
                        *writer = Writer::NEW;
                    }
                }
                if random.u16(..2_000) == 0 {
                    reader.read(pool, (at(time_ns).0, time_ns - 5), &mut seen);
                    assert_eq!(seen.records.len() as i64, time_ns - 6);
                }
            }
            while reader.read(pool, at(150_000), &mut seen).is_some() {}
            assert!(pool.taken() > CHUNKS as u64 && !reader.is_waiting(pool));
            assert!(seen.records == written && seen.malformed == 0);
            let mut tids: rustc_hash::FxHashSet<_> = written.iter().map(|it| it.0).collect();
            tids.extend(threads.iter().filter(|it| !it.1.is_new()).map(|it| it.0));
            assert_eq!(seen.gaps, tids.len(), "only a thread's start is a gap");
        });
    }

    #[test]
    fn an_empty_pool_refuses_until_it_is_read_and_nonsense_holds_nothing_up() {
        with_pool(|pool, mut reader| {
            let (mut writer, mut seen) = (Writer::NEW, Seen::default());
            while writer.renew(pool, 1) {
                writer.write(Head::new(kind::EXIT, 0, 5), []);
                writer.write(Head::new(kind::EXIT, 0, 1 << 46), []);
            }
            assert_eq!(reader.read(pool, at(9), &mut seen), None);
            assert_eq!((seen.records.len(), seen.malformed), (CHUNKS, CHUNKS));
            assert!(writer.renew(pool, 1));
        });
    }
}
