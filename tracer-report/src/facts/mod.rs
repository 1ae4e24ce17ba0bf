//! The facts of a report, as plain data. Its size is bounded however large the trace is.
//!
//! Times are nanoseconds, shares run from 0 to 1, and `None` is unknown. A table without a `rank`
//! adds all ranks up. `docs/analyses.md` defines the figures.

mod basis;
mod caveats;
pub mod code;
pub(crate) mod inflation;
pub mod roofline;
mod serving;
mod shares;
mod sums;
mod vendor;

use serde::{Deserialize, Serialize};
use tracer_query::AbsentRanks;
use tracer_query::passes::path::{Change, PathPart, Prediction, Replay, Timeline};

pub(crate) use self::basis::Basis;
pub use self::serving::Serving;
pub(crate) use self::shares::HostShares;
pub(crate) use self::vendor::Vendor;
use crate::kernels::KernelLimits;

/// Gives each struct of the model the same traits.
macro_rules! plain_data {
    ($($item:item)*) => {
        $(#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)] $item)*
    };
}
use plain_data;

plain_data! {
    /// Everything that `systrace report` knows of a trace.
    pub struct Report {
        /// Whether the capture ended cleanly.
        pub complete: bool,
        /// `None` unless the job is known to have ranks that the trace lacks.
        #[serde(default)]
        pub absent_ranks: Option<AbsentRanks>,
        /// In order of rank.
        pub processes: Listed<Process>,
        pub sources: Listed<SourceStatus>,
        pub losses: Listed<LossCount>,
        /// In order of rank. Empty for an import.
        pub inflation: Listed<Inflation>,
        /// The steps of all ranks together. `None` if there are none.
        pub steps: Option<Steps>,
        /// In order of step.
        pub step_series: Vec<StepPoint>,
        /// In order of rank. Empty unless steps are requests or have phases.
        #[serde(default)]
        pub serving: Listed<Serving>,
        /// The sum over all ranks. `None` if no op and no call was recorded.
        pub host: Option<HostTime>,
        /// The sum over all devices that ran anything. `None` if none did.
        pub device: Option<DeviceTime>,
        /// As `device`, but only during steps, and a server's work between them. `None` without steps.
        pub device_in_steps: Option<DeviceTime>,
        /// Over all devices. `None` if no work has its launch.
        pub launches: Option<Launches>,
        /// Why the devices were idle or, with none, where the steps' time went. The most time first.
        #[serde(default)]
        pub idle_causes: Vec<IdleCause>,
        /// The slow call in which a device idled longest, of the time that the verdict is of.
        #[serde(default)]
        pub slow_call: Option<SlowCall>,
        /// The name of some call that launched a kernel, which tells whose device it is.
        #[serde(skip)]
        pub launch_call: Option<String>,
        #[serde(skip)]
        pub replays_graphs: bool,
        /// By name.
        #[serde(default)]
        pub counters: Vec<CounterRange>,
        #[serde(flatten)]
        pub code: code::Code,
        /// The most time first.
        #[serde(default)]
        pub source_lines: Listed<SourceLine>,
        /// In order of rank.
        pub ranks: Listed<Rank>,
        /// By operation and back end, the most time first.
        #[serde(default)]
        pub collectives: Vec<Collectives>,
        /// The ranks that met others in collectives, the longest delay first.
        #[serde(default)]
        pub stragglers: Listed<Straggler>,
        /// Empty unless a collective hangs. The ranks that have not entered it come first.
        #[serde(default)]
        pub hangs: Listed<Hang>,
        /// In order of rank. Empty without collectives.
        #[serde(default)]
        pub clock_offsets: Listed<ClockOffset>,
        /// Those that ran anything, in order of rank and device.
        pub devices: Listed<Device>,
        /// Ops, autograd nodes and annotations, by self time on host plus device, the most first.
        pub operators: Listed<Operator>,
        /// The same for each set of input shapes. Empty if no shapes were recorded.
        pub operators_by_shape: Listed<Operator>,
        /// `None` unless some operator has both shapes and device time.
        #[serde(default)]
        pub roofline: Option<roofline::Roofline>,
        /// By name, the most time first.
        pub kernels: Listed<Kernel>,
        /// Every kernel, also those left out above, the most time first.
        pub categories: Vec<Category>,
        /// The most time first.
        pub copies: Vec<Copies>,
        /// The most time first.
        pub syncs: Listed<BlockingSync>,
        /// Devices before hosts, then the highest peak first.
        pub memory_peaks: Listed<MemoryPeak>,
        /// For the first few of `memory_peaks`.
        pub memory_timelines: Vec<MemoryTimeline>,
        /// `None` without Nsight Compute's metrics.
        #[serde(skip_deserializing)]
        pub kernel_limits: Option<KernelLimits>,
        /// `None` if no step could be replayed.
        #[serde(skip_deserializing)]
        pub replay: Option<Replay>,
        /// The most time first.
        #[serde(skip_deserializing)]
        pub critical_path: Listed<PathPart>,
        /// For each change that was asked about and, if there were several, for all together.
        #[serde(skip_deserializing)]
        pub what_if: Vec<Prediction>,
        /// For the verdict's advice.
        #[serde(skip)]
        pub advised: Vec<(Change, Prediction)>,
        /// A usual step and the slowest, if they were asked for.
        #[serde(skip)]
        pub timelines: Vec<Timeline>,
    }

    /// The first rows of a longer list.
    pub struct Listed<T> {
        pub rows: Vec<T>,
        /// How many more there are.
        pub left_out: u64,
    }

    pub struct Process {
        pub rank: i32,
        pub pid: i64,
        pub host: String,
        pub command: String,
        /// `systrace`, `pytorch`, `ascend`, `xla`, `nsys` or `rocprof`.
        pub tool: Option<String>,
        /// `minimal`, `standard` or `full`.
        pub level: Option<String>,
        pub start_ns: Option<i64>,
        pub dur_ns: Option<i64>,
    }

    /// What some ranks say of a source.
    pub struct SourceStatus {
        /// As in the table `sources`.
        pub source: String,
        /// Whether it covered nothing on them.
        pub missing: bool,
        pub note: Option<String>,
        pub ranks: i64,
    }

    pub struct Collectives {
        pub name: String,
        pub backend: String,
        pub calls: i64,
        pub total_ns: i64,
        /// The part of that before the last rank came.
        pub wait_ns: Option<i64>,
        pub bytes: Option<i64>,
        pub bus_bytes_per_s: Option<f64>,
    }

    /// A row of the view `stragglers`.
    pub struct Straggler {
        pub rank: i32,
        pub delay_ns: i64,
        pub step_delay_ns: Option<i64>,
        pub delay_share: Option<f64>,
        pub wait_ns: i64,
        pub wait_share: Option<f64>,
        pub collectives: i64,
        pub last_share: f64,
        pub doing: Option<String>,
    }

    /// A row of the view `hangs`.
    pub struct Hang {
        pub rank: i32,
        pub entered: bool,
        pub name: String,
        pub sequence: Option<i64>,
        pub group_size: Option<i64>,
        pub since_ns: Option<i64>,
        pub waited_ns: Option<i64>,
        pub state: Option<String>,
        pub op: Option<String>,
        pub source_line: Option<String>,
    }

    /// A row of the view `clock_offsets`.
    pub struct ClockOffset {
        pub rank: i32,
        pub offset_ns: Option<i64>,
        pub error_ns: Option<i64>,
        pub matches: i64,
    }

    pub struct LossCount {
        pub source: String,
        pub reason: String,
        pub count: i64,
    }

    /// What a capture measured of its own cost: a row of the table `inflation`.
    pub struct Inflation {
        pub rank: i32,
        /// `baseline`, `total`, `cupti`, `probes` or `after_detach`.
        pub part: String,
        pub steps: i64,
        pub step_ns: Option<i64>,
        pub share: Option<f64>,
        pub low: Option<f64>,
        pub high: Option<f64>,
        pub note: Option<String>,
    }

    /// The distribution of step time.
    pub struct Steps {
        pub steps: i64,
        /// How many had their ops recorded.
        pub probed: i64,
        /// What marked their ends, such as `optimizer, scaler`.
        pub sources: String,
        /// Where the host runs ahead, these are the device's times.
        pub total_ns: i64,
        /// The host's own, all the same.
        pub host_total_ns: i64,
        pub min_ns: f64,
        pub p25_ns: f64,
        pub median_ns: f64,
        pub p75_ns: f64,
        pub p95_ns: f64,
        pub p99_ns: f64,
        pub max_ns: f64,
    }

    /// The mean of a step over ranks and devices, or in a long trace of a run of steps.
    pub struct StepPoint {
        pub first_step: i64,
        pub last_step: i64,
        pub dur_ns: f64,
        /// The longest of them, on any rank.
        pub max_ns: i64,
        /// These four add up to about `dur_ns`. `None` where the device was not watched throughout.
        pub compute_ns: Option<f64>,
        pub exposed_communication_ns: Option<f64>,
        pub exposed_memory_ns: Option<f64>,
        pub idle_ns: Option<f64>,
        /// These five add up to about `dur_ns` too. See [`HostTime`].
        pub dataloader_ns: Option<f64>,
        pub sync_ns: Option<f64>,
        pub ops_ns: Option<f64>,
        pub calls_ns: Option<f64>,
        pub outside_ns: Option<f64>,
    }

    /// What the host did, on any thread. Each instant counts once, for the first part that
    /// applies, so the known parts add up to `covered_ns`.
    pub struct HostTime {
        /// How many steps this is of. With 0, it is of all the time that was watched.
        pub steps: i64,
        pub covered_ns: i64,
        /// Fetching from a DataLoader. `None` without ops.
        pub dataloader_ns: Option<i64>,
        /// Blocked until the device caught up. `None` without calls that have a duration.
        pub sync_ns: Option<i64>,
        /// In ops and autograd nodes, with their launches. `None` without ops.
        pub ops_ns: Option<i64>,
        /// In other CUDA calls, outside any op.
        pub calls_ns: Option<i64>,
        /// In none of these: Python, and whatever was not recorded.
        pub outside_ns: i64,
    }

    /// What a device did, from unions of intervals. `compute_ns`, the two `exposed` times and
    /// `idle_ns` add up to `span_ns`.
    pub struct DeviceTime {
        /// From its first work to its last, less the time that was not watched.
        pub span_ns: i64,
        pub busy_ns: i64,
        pub idle_ns: i64,
        pub compute_ns: i64,
        pub communication_ns: i64,
        /// Copies and memsets.
        pub memory_ns: i64,
        /// Communication during compute.
        pub overlap_ns: i64,
        /// Communication without compute.
        pub exposed_communication_ns: i64,
        /// Copies and memsets with nothing else.
        pub exposed_memory_ns: i64,
        /// The part of `idle_ns` before the host had begun to launch the work that came next.
        /// `None` if no work has its launch.
        pub starved_ns: Option<i64>,
    }

    /// From the start of a launch to the start of its work.
    pub struct Launches {
        /// Kernels, copies and memsets whose launch is known.
        pub launches: i64,
        pub mean_latency_ns: f64,
        /// Over several devices, the mean of their medians, weighted by launches.
        pub median_latency_ns: f64,
        pub max_latency_ns: i64,
        /// How much earlier work a launch found unfinished on its stream.
        pub mean_queue_depth: f64,
        pub max_queue_depth: i64,
        /// The share of launches that found none.
        pub empty_queue_share: f64,
    }

    /// A total of `gpu_idle` or of `step_causes`, over the devices and the time that the verdict is of.
    pub struct IdleCause {
        pub cause: String,
        /// Only of `unknown`.
        pub detail: Option<String>,
        pub total_ns: i64,
        /// Of all the time, busy or idle.
        pub share: f64,
        pub remedy: String,
    }

    pub struct SlowCall {
        pub rank: i32,
        pub call: String,
        /// The innermost span around it.
        pub op: Option<String>,
        pub dur_ns: i64,
        /// How many slow calls left a device idle, this one among them.
        pub calls: i64,
    }

    pub struct CounterRange {
        pub name: String,
        pub mean: Option<f64>,
        pub min: Option<f64>,
        pub max: Option<f64>,
    }

    /// A row of the view `source_lines`.
    pub struct SourceLine {
        pub source_line: String,
        pub module: Option<String>,
        pub cpu_ns: Option<i64>,
        pub gpu_ns: Option<i64>,
        pub host_ns: Option<i64>,
    }

    pub struct Rank {
        pub rank: i32,
        pub steps: Option<Steps>,
        pub host: Option<HostTime>,
        /// Its devices as one: busy while any of them is.
        pub device: Option<DeviceTime>,
    }

    pub struct Device {
        pub rank: i32,
        pub device: i32,
        pub name: Option<String>,
        pub memory_bytes: Option<i64>,
        pub multiprocessors: Option<i64>,
        pub compute_capability: Option<String>,
        pub time: DeviceTime,
        /// As `time`, but only during steps.
        pub in_steps: Option<DeviceTime>,
        pub launches: Option<Launches>,
    }

    /// A row of `key_averages().table()`.
    pub struct Operator {
        /// `op`, `autograd` or `annotation`.
        pub kind: String,
        pub name: String,
        /// JSON text. Only in `operators_by_shape`.
        pub input_shapes: Option<String>,
        pub calls: i64,
        /// Without the spans and CUDA calls inside.
        pub self_host_ns: Option<i64>,
        pub total_host_ns: Option<i64>,
        /// The work that it launched itself. `None` if the trace has no device work.
        pub self_device_ns: Option<i64>,
        /// With that of the spans inside.
        pub total_device_ns: Option<i64>,
        pub flops: Option<f64>,
        /// Over the device time of the calls that have FLOPs, or their host time on a CPU.
        pub flops_per_s: Option<f64>,
    }

    /// All runs of one name. Geometry and occupancy are those of its launch with the most time.
    #[serde(default)]
    pub struct Kernel {
        pub name: String,
        /// As `kernel_category(name)`.
        pub category: String,
        pub calls: i64,
        pub total_ns: i64,
        pub min_ns: i64,
        pub max_ns: i64,
        /// `None` where the name cannot tell.
        pub tensor_cores: Option<bool>,
        pub grid: Option<[i64; 3]>,
        pub block: Option<[i64; 3]>,
        pub registers: Option<i64>,
        pub shared_memory: Option<i64>,
        /// The share of a multiprocessor's warps that its resources allow.
        pub occupancy: Option<f64>,
        /// `warps`, `registers`, `shared memory` or `blocks`.
        pub occupancy_limiter: Option<String>,
        /// Under 1, the grid leaves multiprocessors empty.
        pub blocks_per_sm: Option<f64>,
        /// The op that launched it most often.
        pub op: Option<String>,
    }

    /// Kernel time is a plain sum here, in which parallel streams count twice.
    pub struct Category {
        pub category: String,
        pub calls: i64,
        pub total_ns: i64,
        /// Of kernels that use Tensor Cores, and of those whose names cannot tell.
        pub tensor_core_ns: i64,
        pub tensor_core_unknown_ns: i64,
        /// Kernels that ran for under 10 µs, which is about what a launch costs the host.
        pub short_calls: i64,
    }

    pub struct Copies {
        /// `HtoD`, `DtoH`, `DtoD`, `HtoH`, `PtoP`, `memset` or `other`.
        pub kind: String,
        pub pageable: Option<bool>,
        pub copies: i64,
        pub bytes: Option<i64>,
        pub total_ns: i64,
        pub bytes_per_s: Option<f64>,
    }

    /// Calls in which the host waited for the device.
    pub struct BlockingSync {
        /// The innermost span around the call.
        pub op: Option<String>,
        /// The outermost op around it, which is what the program called: `aten::item`.
        pub outer_op: Option<String>,
        /// `cudaStreamSynchronize`, `cudaMemcpy`, ...
        pub call: String,
        pub calls: i64,
        pub total_ns: Option<i64>,
        pub max_ns: Option<i64>,
    }

    pub struct MemoryPeak {
        pub rank: i32,
        /// `None` is the host.
        pub device: Option<i32>,
        pub peak_allocated_bytes: Option<i64>,
        pub peak_reserved_bytes: Option<i64>,
        /// The device's whole memory.
        pub capacity_bytes: Option<i64>,
        /// When the allocated bytes first peaked, and in which step and op.
        pub time_ns: Option<i64>,
        pub step: Option<i64>,
        pub op: Option<String>,
        pub allocations: i64,
    }

    pub struct MemoryTimeline {
        pub rank: i32,
        pub device: Option<i32>,
        /// In order of time.
        pub points: Vec<MemoryPoint>,
    }

    /// The highest totals in a slice of time, whose first event is at `time_ns`.
    pub struct MemoryPoint {
        pub time_ns: i64,
        pub allocated_bytes: Option<i64>,
        pub reserved_bytes: Option<i64>,
    }
}
