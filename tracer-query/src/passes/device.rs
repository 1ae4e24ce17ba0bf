//! A sweep through each rank's device work in order of start: what kept each device busy, and how
//! long its work had waited.

use std::collections::{BTreeMap, VecDeque};

use anyhow::Result;
use datafusion::arrow::array::{Int64Array, RecordBatch};
use tracer_store::Table;

use super::ids::Ids;
use super::intervals::{Frames, Mix, Mixer, Span, Times, length_within, within};
use super::pace::Paces;
use super::pass::Pass;
use super::rank::{EVER, Rank, Step};
use super::rows::{Layout, Rows};
use super::serving;
use super::work::Work;
use crate::parts::{Columns, Decode, InStartOrder, known};
use crate::primitives::kernel_kinds::{KernelType, copy_type, kernel_type};

pub(super) static PASS: Pass = Pass {
    reads: &[
        (Table::Kernels, "start_ns"),
        (Table::Copies, "start_ns"),
        (Table::RuntimeCalls, "id"),
        (Table::Steps, "step"),
        (Table::Sources, "start_ns"),
        (Table::Processes, "start_ns"),
    ],
    makes: &[TIMES, WAITS, QUEUES, SERVED],
    run,
};

const TIMES: Layout = Layout::table(
    "device_times",
    "device step span_ns busy_ns idle_ns compute_ns communication_ns memory_ns overlap_ns
              exposed_communication_ns exposed_memory_ns starved_ns",
);
/// The same, over a server's steps and the pauses between them.
const SERVED: Layout = Layout::table("served_times", TIMES.columns);
/// The time from the start of a call to the start of each kernel, copy or memset that it launched.
/// A few microseconds mean that the device was waiting; a long time, that the host runs ahead.
/// A quantile is the value at that place in the sorted order, rounded down. The device's clock can
/// make a latency slightly negative.
const WAITS: Layout = Layout::view(
    "launch_latency",
    "device launches mean_ns min_ns median_ns p90_ns max_ns",
);
const QUEUES: Layout = Layout::table(
    "stream_queues",
    "device stream launches found_empty depth_sum max_depth",
);

const COMPUTE: Mix = 1 << KernelType::Compute as usize;
const COMMUNICATION: Mix = 1 << KernelType::Communication as usize;
const MEMORY: Mix = 1 << KernelType::Memory as usize;
/// Idle, and the next work not yet launched.
const STARVED: Mix = 1 << 3;

fn run(rank: &Rank, paces: &Paces) -> Result<Vec<RecordBatch>> {
    sweep(rank, &paces.of(rank)?)
}

pub(super) fn sweep(rank: &Rank, steps: &[Step]) -> Result<Vec<RecordBatch>> {
    let launches = Launches::read(rank, rank.work().next().is_some())?;
    let (watched, watched_steps) = rank.device_coverage()?;
    let served = serving::served(rank, steps)?;
    let served = Vec::from_iter(served.iter().flat_map(|it| within(it, &watched_steps)));

    let mut together = Activity::new(&watched, &[], &[], &[]);
    let mut devices = BTreeMap::new();
    let mut ordered = InStartOrder::<TypedWork>::new(rank.work().cloned());
    while let Some((
        TypedWork {
            work,
            streams,
            types,
        },
        row,
    )) = ordered.next_row()?
    {
        let ran = work.times(row);
        let launch = known(&work.calls, row).and_then(|id| launches.start_of(id));
        let device = devices.entry(work.devices.value(row));
        let device = device.or_insert_with(|| Device {
            activity: Activity::new(&watched, steps, &watched_steps, &served),
            waits: Vec::new(),
            streams: BTreeMap::new(),
        });
        together.add(types[row], &ran, launch);
        device.activity.add(types[row], &ran, launch);
        device.waits.extend(launch.map(|at| ran.start - at));
        let queue = device.streams.entry(streams.value(row));
        queue.or_default().add(launch, ran.end);
    }

    let [mut times, mut waits, mut queues, mut of_server] =
        [TIMES, WAITS, QUEUES, SERVED].map(|it| Rows::new(&it));
    together.finish(None, &mut times, &mut of_server);
    for (number, mut device) in devices {
        device
            .activity
            .finish(Some(number), &mut times, &mut of_server);
        write_waits(number, &mut device.waits, &mut waits);
        for (stream, it) in device.streams.iter().filter(|(_, it)| it.launches > 0) {
            queues.integers([number, *stream, it.launches]);
            queues.integers([it.found_empty, it.depth_sum, it.max_depth]);
        }
    }
    let tables = [times, waits, queues, of_server].into_iter();
    tables.map(|rows| rows.finish(rank.rank)).collect()
}

/// When each call began.
struct Launches(Option<(Ids, Vec<i64>)>);

impl Launches {
    fn read(rank: &Rank, needed: bool) -> Result<Self> {
        if !needed {
            return Ok(Self(None));
        }
        let ids = Ids::of(rank, Table::RuntimeCalls)?;
        let mut starts = vec![i64::MIN; ids.len];
        rank.scan(Table::RuntimeCalls, &["id", "start_ns"], |columns| {
            let (calls, times) = (columns.integers("id"), columns.integers("start_ns"));
            for (&id, &start) in calls.values().iter().zip(times.values()) {
                if let Some(place) = ids.place(id) {
                    starts[place] = start;
                }
            }
        })?;
        Ok(Self(Some((ids, starts))))
    }

    fn start_of(&self, id: i64) -> Option<i64> {
        let (ids, starts) = self.0.as_ref()?;
        Some(starts[ids.place(id)?]).filter(|&start| start != i64::MIN)
    }
}

struct TypedWork {
    work: Work,
    streams: Int64Array,
    types: Vec<KernelType>,
}

impl Decode for TypedWork {
    const COLUMNS: &[&str] = &[
        "device", "stream", "call_id", "name", "kind", "origin", "start_ns", "dur_ns",
    ];

    fn decode(columns: &Columns) -> Self {
        let names = columns.text("name");
        let by_key = names
            .distinct
            .iter()
            .map(|it| kernel_type(it.unwrap_or_default()));
        let by_key: Vec<_> = by_key.collect();
        let (kinds, origins) = (columns.text("kind"), columns.text("origin"));
        let type_of = |row| match columns.table {
            Table::Kernels => by_key[names.key(row)],
            _ => copy_type(kinds.get(row), origins.get(row)),
        };
        Self {
            work: Work::decode(columns),
            streams: columns.integers("stream"),
            types: (0..columns.len()).map(type_of).collect(),
        }
    }
}

struct Device<'a> {
    activity: Activity<'a>,
    waits: Vec<i64>,
    streams: BTreeMap<i64, Queue>,
}

/// What a device, or all of a rank's together, did in all and during each step.
struct Activity<'a> {
    mixer: Mixer,
    /// From the first start to the latest end.
    extent: Option<Span>,
    has_launches: bool,
    watched: &'a [Span],
    whole: Frames,
    steps: &'a [Step],
    watched_steps: &'a [Span],
    /// A frame for each step, and a last one for all that is `served`.
    by_step: Frames,
    served: &'a [Span],
}

impl<'a> Activity<'a> {
    fn new(
        watched: &'a [Span],
        steps: &'a [Step],
        watched_steps: &'a [Span],
        served: &'a [Span],
    ) -> Self {
        let by_step = Frames::new(steps.iter().map(|it| it.span.clone()), watched_steps);
        Self {
            mixer: Mixer::default(),
            extent: None,
            has_launches: false,
            watched,
            whole: Frames::new([EVER].into_iter(), watched),
            steps,
            watched_steps,
            by_step: by_step.and_one_of(served),
            served,
        }
    }

    fn add(&mut self, class: KernelType, ran: &Span, launch: Option<i64>) {
        self.mixer.add(class as usize, ran, |stretch, mix| {
            self.whole.add(&stretch, mix);
            self.by_step.add(&stretch, mix);
        });
        if let Some(launch) = launch {
            self.has_launches = true;
            let idle_since = self.extent.as_ref().map(|extent| extent.end);
            let starved = idle_since.unwrap_or(EVER.start)..launch.min(ran.start);
            if starved.start < starved.end {
                self.by_step.add(&starved, STARVED);
                if idle_since.is_some() {
                    self.whole.add(&starved, STARVED);
                }
            }
        }
        let extent = self.extent.get_or_insert(ran.clone());
        extent.end = extent.end.max(ran.end);
    }

    fn finish(mut self, device: Option<i64>, rows: &mut Rows, of_server: &mut Rows) {
        let Some(extent) = self.extent else { return };
        self.mixer.advance(extent.end, |stretch, mix| {
            self.whole.add(&stretch, mix);
            self.by_step.add(&stretch, mix);
        });
        self.by_step.add(&(extent.end..EVER.end), STARVED);
        let write = |rows: &mut Rows, step: Option<i64>, span_ns: i64, times: &Times| {
            let busy = times.of(COMPUTE | COMMUNICATION | MEMORY, 0);
            let communication = times.of(COMMUNICATION, 0);
            let exposed = times.of(COMMUNICATION, COMPUTE);
            rows.integers([device, step])
                .integers([span_ns, busy, span_ns - busy, times.of(COMPUTE, 0)])
                .integers([communication, times.of(MEMORY, 0), communication - exposed])
                .integers([exposed, times.of(MEMORY, COMPUTE | COMMUNICATION)])
                .integers([self.has_launches.then(|| times.of(STARVED, 0))]);
        };
        let span_ns = length_within(&extent, self.watched);
        write(rows, None, span_ns, &self.whole.times[0]);
        for (step, times) in self.steps.iter().zip(&self.by_step.times) {
            match length_within(&step.span, self.watched_steps) {
                0 => {}
                span_ns => write(rows, Some(step.step), span_ns, times),
            }
        }
        if let span_ns @ 1.. = length_within(&EVER, self.served) {
            write(
                of_server,
                None,
                span_ns,
                &self.by_step.times[self.steps.len()],
            );
        }
    }
}

/// A stream runs its work in the order of launch.
#[derive(Default)]
struct Queue {
    /// The ends of earlier work that the latest launch found unfinished.
    unfinished: VecDeque<i64>,
    launches: i64,
    found_empty: i64,
    depth_sum: i64,
    max_depth: i64,
}

impl Queue {
    fn add(&mut self, launch: Option<i64>, end: i64) {
        if let Some(launch) = launch {
            while self.unfinished.front().is_some_and(|&end| end <= launch) {
                self.unfinished.pop_front();
            }
            let depth = self.unfinished.len() as i64;
            self.launches += 1;
            self.found_empty += i64::from(depth == 0);
            self.depth_sum += depth;
            self.max_depth = self.max_depth.max(depth);
        }
        self.unfinished.push_back(end);
    }
}

fn write_waits(device: i64, waits: &mut [i64], rows: &mut Rows) {
    let count = waits.len();
    if count == 0 {
        return;
    }
    let mean = waits.iter().map(|&ns| ns as f64).sum::<f64>() / count as f64;
    let quantile = |percent| *waits.select_nth_unstable((count - 1) * percent / 100).1;
    rows.integers([device, count as i64])
        .float(Some(mean))
        .integers([0, 50, 90, 100].map(quantile));
}
