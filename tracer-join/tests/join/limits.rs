//! Input that would take memory without end.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::collections::HashMap;

use tracer_join::Recorder;
use tracer_store::event::*;
use tracer_store::{Progress, Table, losses::Loss};

use crate::capture::{execution, kernel};
use crate::files::{begun, lines};
use crate::job::START_NS;

const BUDGET_BYTES: isize = 120 << 20;

thread_local! {
    /// The bytes that this thread holds, and the most that it has held.
    static HEAP: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(change: isize) {
    let (held, peak) = HEAP.get();
    HEAP.set((held + change, peak.max(held + change)));
}

// SAFETY: every request goes to the system's allocator unchanged, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size as isize - layout.size() as isize);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.realloc(pointer, layout, size) }
    }
}

/// One turn of a flood: a few events, 1 µs after the last turn's.
struct Turn<'a> {
    recorder: &'a mut Recorder,
    number: u32,
    time_ns: i64,
    name: NameId,
}

impl Turn<'_> {
    fn open(&mut self, tid: u32, kind: SpanKind, name: NameId) {
        let (tid, time_ns, token) = (Tid(tid), self.time_ns, SpanToken(self.number.into()));
        self.recorder.host(HostEvent::Open {
            tid,
            time_ns,
            token,
            kind,
            name,
        });
    }

    fn close(&mut self, tid: u32) {
        let (tid, time_ns, token) = (Tid(tid), self.time_ns + 900, SpanToken(self.number.into()));
        self.recorder.host(HostEvent::Close {
            tid,
            time_ns,
            token,
            ending: Ending::Returned,
        });
    }

    fn hit(&mut self, tid: u32) {
        let (tid, time_ns, name) = (Tid(tid), self.time_ns + 100, self.name);
        self.recorder.host(HostEvent::Call {
            tid,
            time_ns,
            class: CallClass::Launch,
            name,
        });
    }

    /// Reports the launch's kernel, and its API record if `has_record`.
    fn report(&mut self, tid: u32, has_record: bool) {
        let call = ApiCall {
            tid: Tid(tid),
            correlation_id: self.number,
            start_ns: self.time_ns + 200,
            end_ns: self.time_ns + 800,
            class: CallClass::Launch,
            is_driver: false,
            name: self.name,
        };
        if has_record {
            self.recorder.device(DeviceEvent::Api(call));
        }
        self.recorder
            .device(DeviceEvent::Kernel(kernel(self.name, execution(&call))));
    }
}

/// Returns what was stored, and the losses by reason.
fn flood(turns: u32, mut play: impl FnMut(&mut Turn)) -> (Progress, HashMap<String, u64>) {
    HEAP.set((0, 0));
    let (mut recorder, trace, _scratch) = begun();
    let name = recorder.names().intern("name");
    for number in 0..turns {
        let time_ns = START_NS + 1000 * i64::from(number);
        if number % 8192 == 0 {
            recorder.advance(time_ns).unwrap();
        }
        play(&mut Turn {
            recorder: &mut recorder,
            number,
            time_ns,
            name,
        });
    }
    recorder.end(START_NS + 1000 * i64::from(turns));
    let progress = recorder.finish().unwrap();
    let (_, peak) = HEAP.get();
    assert!(peak < BUDGET_BYTES, "{} MB", peak >> 20);

    let mut lost = HashMap::new();
    for line in lines(&trace, Table::Losses) {
        let cells: Vec<_> = line.split('|').collect();
        *lost.entry(cells[1].to_owned()).or_default() += cells[2].parse::<u64>().unwrap();
    }
    (progress, lost)
}

#[test]
fn cupti_falls_silent() {
    let (progress, lost) = flood(4_000_000, |turn| {
        turn.open(1, SpanKind::Op, turn.name);
        turn.hit(1);
        turn.close(1);
    });
    assert_eq!(
        [progress.ops, progress.calls, progress.lost],
        [4_000_000; 3]
    );
    assert_eq!(lost[Loss::LaunchUnreported.describe().reason], 4_000_000);
}

#[test]
fn threads_come_and_go_and_leave_spans_open() {
    let (progress, lost) = flood(1_000_000, |turn| {
        turn.open(turn.number / 4, SpanKind::Op, turn.name)
    });
    assert_eq!(progress.ops, 1_000_000);
    assert!(lost[Loss::SpanEvicted.describe().reason] > 900_000);
}

#[test]
fn threads_come_faster_than_they_can_be_followed() {
    let (progress, lost) = flood(250_000, |turn| {
        (0..4).for_each(|thread| turn.hit(4 * turn.number + thread))
    });
    assert_eq!(
        progress.calls + lost[Loss::TooManyThreads.describe().reason],
        1_000_000
    );
}

#[test]
fn a_thread_for_each_request_loses_nothing() {
    // 25,000 requests a second, which CUPTI reports 0.2 s late.
    const EVERY: u32 = 40;
    const LAG: u32 = 200_000;
    const REQUESTS: u32 = 60_000;
    for has_hits in [false, true] {
        let (progress, lost) = flood(REQUESTS * EVERY + LAG, |turn| {
            if turn.number % EVERY != 0 {
                return;
            }
            if turn.number < REQUESTS * EVERY {
                turn.open(turn.number, SpanKind::Op, turn.name);
                if has_hits {
                    turn.hit(turn.number);
                }
                turn.close(turn.number);
            }
            if let Some(number) = turn.number.checked_sub(LAG) {
                (turn.number, turn.time_ns) = (number, turn.time_ns - 1000 * i64::from(LAG));
                turn.report(number, true);
            }
        });
        assert_eq!(lost, HashMap::new());
        assert_eq!([progress.ops, progress.kernels], [u64::from(REQUESTS); 2]);
    }
}

#[test]
fn a_flood_of_healthy_launches_loses_nothing() {
    let (progress, _) = flood(1_000_000, |turn| {
        turn.hit(1);
        turn.report(1, true);
    });
    assert_eq!(
        [progress.calls, progress.kernels, progress.lost],
        [1_000_000, 1_000_000, 0]
    );
}

#[test]
fn every_queue_fills_at_once() {
    let (progress, lost) = flood(1_500_000, |turn| {
        if turn.number % 10_000 == 0 {
            let backward = turn.recorder.names().intern(BACKWARD);
            turn.open(4, SpanKind::Autograd, backward);
            turn.close(4);
        }
        let numbered = turn
            .recorder
            .names()
            .intern(&format!("step {}", turn.number));
        turn.open(1, SpanKind::Annotation, numbered);
        turn.hit(1);
        turn.report(1, turn.number % 1000 != 999);
        turn.close(1);
        turn.hit(2);
        turn.hit(3);
        if turn.number % 16 == 0 {
            let letters = turn
                .number
                .to_string()
                .bytes()
                .map(|digit| (digit + 49) as char)
                .collect::<String>();
            let unique = turn.recorder.names().intern(&letters.repeat(40));
            turn.open(100 + turn.number / 16 % 64, SpanKind::Annotation, unique);
        }
    });
    assert_eq!([progress.calls, progress.kernels], [4_500_000, 1_500_000]);
    assert_eq!(lost[Loss::LaunchUnreported.describe().reason], 3_001_500);
    assert_eq!(lost[Loss::KernelWithoutCall.describe().reason], 1500);
    assert!(lost[Loss::NameReplaced.describe().reason] > 1_000_000);
}
