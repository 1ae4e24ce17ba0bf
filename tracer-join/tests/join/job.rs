//! A made-up training job, and a CUPTI that reports it late and out of order.

use std::path::Path;

use fastrand::Rng;
use tracer_join::Recorder;
use tracer_store::event::*;
use tracer_store::names::Names;
use tracer_store::writer::{Attempt, Place, Writer};
use tracer_store::{Error, Folder, Process};

pub const START_NS: i64 = 1_800_000_000_000_000_000;
pub const MS: i64 = 1_000_000;
const MAIN: Tid = Tid(4100);
const AUTOGRAD: Tid = Tid(4177);

/// Makes the folder `trace`, and a recorder of one rank in it, as a capture does.
pub fn recorder(trace: &Path, process: Process) -> Result<Recorder, Error> {
    Writer::create_folder(trace)?;
    let (rank, tag) = (process.rank, "tag".to_owned());
    let mut recorder = Recorder::aside(Folder::open(trace).unwrap().into(), process, tag.clone())?;
    let attempt = Attempt {
        tag,
        ..Attempt::default()
    };
    recorder.move_to(Some(Place { rank, attempt }))?;
    Ok(recorder)
}

#[derive(Clone, Copy)]
pub struct Settings {
    pub seed: u64,
    /// Ops in the forward pass. The backward pass has twice as many.
    pub forward_ops: usize,
    /// The usual time between two ops.
    pub gap_ns: i64,
    /// CUPTI's clock less the probes'.
    pub skew_ns: i64,
    /// How long one buffer in eight is withheld, at most.
    pub withheld_ns: i64,
    /// The share of calls that the probes miss, and that CUPTI has no API record of.
    pub lost_hits: f64,
    pub lost_records: f64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            seed: 1,
            forward_ops: 300,
            gap_ns: 6000,
            skew_ns: 0,
            withheld_ns: 2000 * MS,
            lost_hits: 0.0,
            lost_records: 0.0,
        }
    }
}

/// What really happened in one launch.
#[derive(Clone, Copy)]
#[allow(
    dead_code,
    reason = "the benchmark shares this file, and checks only counts"
)]
pub struct Launch {
    pub correlation_id: u32,
    pub op_start_ns: i64,
    pub step: u32,
    pub has_hit: bool,
    pub has_record: bool,
}

/// What the job's sources deliver at one time.
#[derive(Default)]
pub struct Delivery {
    pub host: Vec<HostEvent>,
    pub device: Vec<DeviceEvent>,
    pub watermark_ns: i64,
    pub launches: Vec<Launch>,
}

impl Delivery {
    pub fn record(self, recorder: &mut Recorder) -> Result<(), Error> {
        for event in self.host {
            recorder.host(event);
        }
        for event in self.device {
            recorder.device(event);
        }
        recorder.advance(self.watermark_ns)
    }
}

/// One operator of the model, which every step runs in much the same time.
#[derive(Clone)]
struct Layer {
    name: NameId,
    inner: Option<NameId>,
    host_ns: i64,
    kernels: Vec<(Kernel, i64)>,
}

pub struct Job {
    settings: Settings,
    rng: Rng,
    layers: Vec<Layer>,
    /// The backward pass, the optimizer, and the runtime's and the driver's launch.
    names: [NameId; 4],
    now_ns: i64,
    gpu_ns: i64,
    step: u32,
    correlation_id: u32,
    out: Delivery,
    buffer: Vec<DeviceEvent>,
    /// Full buffers, and when each is delivered.
    buffers: Vec<(i64, Vec<DeviceEvent>)>,
}

impl Job {
    pub fn new(settings: Settings, names: &mut Names) -> Self {
        let mut rng = Rng::with_seed(settings.seed);
        let layers = (0..settings.forward_ops * 3 + 8).map(|_| layer(&mut rng, names));
        Self {
            settings,
            layers: layers.collect(),
            rng,
            names: [
                BACKWARD,
                "Optimizer.step#AdamW.step",
                "cudaLaunchKernel",
                "cuLaunchKernel",
            ]
            .map(|name| names.intern(name)),
            now_ns: START_NS + MS,
            gpu_ns: 0,
            step: 0,
            // It wraps within the first steps.
            correlation_id: u32::MAX - 20_000,
            out: Delivery::default(),
            buffer: Vec::new(),
            buffers: Vec::new(),
        }
    }

    /// Runs one step.
    pub fn step(&mut self) -> Delivery {
        let [backward, optimizer, ..] = self.names;
        let forward = self.settings.forward_ops;
        let layers = std::mem::take(&mut self.layers);
        self.run(MAIN, &layers[..forward]);
        let pass = self.open(MAIN, SpanKind::Autograd, backward);
        self.run(AUTOGRAD, &layers[forward..3 * forward]);
        self.close(MAIN, pass);
        let update = self.open(MAIN, SpanKind::Annotation, optimizer);
        self.run(MAIN, &layers[3 * forward..]);
        self.close(MAIN, update);
        self.layers = layers;
        self.step += 1;
        self.deliver(self.now_ns)
    }

    /// Hands over all that CUPTI still holds.
    pub fn flush(&mut self) -> Delivery {
        self.seal_buffer();
        self.deliver(i64::MAX)
    }

    fn deliver(&mut self, due_ns: i64) -> Delivery {
        for (_, buffer) in self
            .buffers
            .extract_if(.., |(time_ns, _)| *time_ns <= due_ns)
        {
            self.out.device.extend(buffer);
        }
        self.out.watermark_ns = self.now_ns + 1;
        std::mem::take(&mut self.out)
    }

    fn run(&mut self, tid: Tid, layers: &[Layer]) {
        for layer in layers {
            let outer = self.open(tid, SpanKind::Op, layer.name);
            self.pass(layer.host_ns);
            let inner = layer.inner.map(|name| self.open(tid, SpanKind::Op, name));
            for &(kernel, gpu_ns) in &layer.kernels {
                self.launch(tid, inner.unwrap_or(outer), kernel, gpu_ns);
            }
            if let Some(inner) = inner {
                self.close(tid, inner);
            }
            self.close(tid, outer);
        }
    }

    /// Returns the span's start, which is also its token.
    fn open(&mut self, tid: Tid, kind: SpanKind, name: NameId) -> i64 {
        let time_ns = self.pass(self.settings.gap_ns);
        let token = SpanToken(time_ns as u64);
        self.out.host.push(HostEvent::Open {
            tid,
            time_ns,
            token,
            kind,
            name,
        });
        time_ns
    }

    fn close(&mut self, tid: Tid, start_ns: i64) {
        let (time_ns, token) = (self.pass(1200), SpanToken(start_ns as u64));
        let ending = Ending::Returned;
        self.out.host.push(HostEvent::Close {
            tid,
            time_ns,
            token,
            ending,
        });
    }

    /// A runtime call, with a driver call inside it that the probe sees.
    fn launch(&mut self, tid: Tid, op_start_ns: i64, mut kernel: Kernel, gpu_ns: i64) {
        let [.., runtime, driver] = self.names;
        let class = CallClass::Launch;
        let [start_ns, time_ns, inner_start_ns, inner_end_ns, end_ns] =
            [700, 600, 500, 2500, 200].map(|usual_ns| self.pass(usual_ns));
        // Calls that nobody records take ids too.
        self.correlation_id = self.correlation_id.wrapping_add(3 + kernel.name.0 % 20);
        let launch = Launch {
            correlation_id: self.correlation_id,
            op_start_ns,
            step: self.step,
            has_hit: self.rng.f64() >= self.settings.lost_hits,
            has_record: self.rng.f64() >= self.settings.lost_records,
        };
        self.out.launches.push(launch);
        if launch.has_hit {
            self.out.host.push(HostEvent::Call {
                tid,
                time_ns,
                class,
                name: driver,
            });
        }
        let records = [
            (driver, inner_start_ns, inner_end_ns),
            (runtime, start_ns, end_ns),
        ];
        for (name, start_ns, end_ns) in records.into_iter().filter(|_| launch.has_record) {
            self.buffer.push(DeviceEvent::Api(ApiCall {
                tid,
                correlation_id: launch.correlation_id,
                start_ns: start_ns + self.settings.skew_ns,
                end_ns: end_ns + self.settings.skew_ns,
                class,
                is_driver: name == driver,
                name,
            }));
        }
        kernel.execution.correlation_id = launch.correlation_id;
        kernel.execution.start_ns = self.gpu_ns.max(end_ns) + self.jitter(2000);
        self.gpu_ns = kernel.execution.start_ns + self.jitter(gpu_ns);
        kernel.execution.end_ns = self.gpu_ns;
        self.buffer.push(DeviceEvent::Kernel(kernel));
        if self.buffer.len() >= 8 * self.settings.forward_ops {
            self.seal_buffer();
        }
    }

    fn seal_buffer(&mut self) {
        let mut buffer = std::mem::take(&mut self.buffer);
        self.rng.shuffle(&mut buffer);
        let is_withheld = self.rng.u8(..8) == 0;
        let delay_ns = self.rng.i64(
            0..=if is_withheld {
                self.settings.withheld_ns
            } else {
                200 * MS
            },
        );
        self.buffers.push((self.now_ns + delay_ns, buffer));
    }

    fn pass(&mut self, usual_ns: i64) -> i64 {
        self.now_ns += self.jitter(usual_ns);
        self.now_ns
    }

    /// Within a fifth of the usual time, and now and then several times as long.
    fn jitter(&mut self, usual_ns: i64) -> i64 {
        let most_ns = if self.rng.u8(..100) == 0 {
            usual_ns * 10
        } else {
            usual_ns * 6 / 5
        };
        self.rng.i64(usual_ns * 4 / 5..=most_ns)
    }
}

fn layer(rng: &mut Rng, names: &mut Names) -> Layer {
    let mut op = |rng: &mut Rng| names.intern(&format!("aten::op{}", rng.u8(..60)));
    let (name, inner) = (op(rng), (rng.u8(..4) == 0).then(|| op(rng)));
    let kernels = (0..[0, 1, 1, 1, 0, 2][rng.usize(..6)]).map(|_| {
        let variant = rng.u32(..80);
        let mangled = format!(
            "_ZN2at6native29vectorized_elementwise_kernelILi{variant}ENS0_13BinaryFunctorIfffNS0_\
             15binary_internal10MulFunctorIfEEEESt5arrayIPcLm3EEEEviT0_T1_"
        );
        let kernel = Kernel {
            execution: Execution {
                correlation_id: 0,
                device: 0,
                stream: 7,
                graph_id: 0,
                node: Default::default(),
                start_ns: 0,
                end_ns: 0,
            },
            name: names.intern(&mangled),
            grid: [rng.u32(1..4096), rng.u32(1..4), 1],
            block: [128 << (variant % 3), 1, 1],
            registers: 16 + variant,
            shared_memory: variant % 4 * 16_384,
        };
        (kernel, 1500 << rng.u32(..6))
    });
    Layer {
        name,
        inner,
        kernels: kernels.collect(),
        host_ns: rng.i64(500..8000),
    }
}
