//! The report's tables. The page shows all their columns, and the text some.

use super::model::{DeviceTime, Kernel, Listed, Operator, Rank, Report};
use super::table::{Cell, Table, metric};
use crate::summary::units::{count, duration};

impl Report {
    pub(super) fn operator_table(&self) -> Table {
        let about =
            "Self time leaves out the spans and CUDA calls inside. Total time includes them.";
        self.operators_in(Table::new("Operators", about), &self.operators)
    }

    pub(super) fn shape_table(&self) -> Table {
        self.operators_in(
            Table::new("Operators by input shape", ""),
            &self.operators_by_shape,
        )
    }

    fn operators_in(&self, table: Table, operators: &Listed<Operator>) -> Table {
        let rows = &operators.rows;
        table
            .column("Operator", rows, |op| Cell::Text(op.name.clone()))
            .column("Input shapes", rows, |op| {
                Cell::words(op.input_shapes.as_ref())
            })
            .column("Kind", rows, |op| Cell::Text(op.kind.clone()))
            .column("Calls", rows, |op| Cell::count(op.calls))
            .column("Host self", rows, |op| Cell::time(op.self_host_ns))
            .column("Host total", rows, |op| Cell::time(op.total_host_ns))
            .column("Device self", rows, |op| Cell::time(op.self_device_ns))
            .column("Device total", rows, |op| Cell::time(op.total_device_ns))
            .column("FLOP/s", rows, |op| {
                Cell::figure(op.flops_per_s, |it| metric(it, ""))
            })
            .noting(self.host_caveats())
            .noting(self.link_caveats())
            .leaving_out(operators.left_out)
    }

    pub(super) fn kernel_ns(&self) -> i64 {
        self.categories.iter().map(|it| it.total_ns).sum()
    }

    pub(super) fn kernel_table(&self) -> Table {
        let rows = &self.kernels.rows;
        let mean = |it: &Kernel| Cell::figure(it.total_ns as f64 / it.calls as f64, duration);
        let yes = |it: bool| if it { "yes" } else { "no" };
        Table::new("Kernels", "Tensor Core use is read from the name.")
            .column("Kernel", rows, |it| Cell::Kernel(it.name.clone()))
            .column("Calls", rows, |it| Cell::count(it.calls))
            .column("Total", rows, |it| Cell::time(it.total_ns))
            .column("Share", rows, |it| {
                Cell::share(it.total_ns, self.kernel_ns())
            })
            .column("Mean", rows, mean)
            .column("Tensor Cores", rows, |it| {
                Cell::words(it.tensor_cores.map(yes))
            })
            .column("Category", rows, |it| Cell::Text(it.category.clone()))
            .column("Operator", rows, |it| Cell::words(it.op.as_ref()))
            .noting(self.device_caveats())
            .leaving_out(self.kernels.left_out)
    }

    pub(super) fn geometry_table(&self) -> Table {
        let rows: Vec<_> = self
            .kernels
            .rows
            .iter()
            .filter(|it| it.block.is_some())
            .collect();
        let about = "Of each kernel's launch with the most time. Occupancy is the most that its \
            registers, shared memory and block size allow.";
        let size = |it: Option<[i64; 3]>| Cell::words(it.map(|[x, y, z]| format!("{x}×{y}×{z}")));
        let blocks = |it: &&Kernel| Cell::figure(it.blocks_per_sm, |n| format!("{n:.2}"));
        Table::new("Launch shapes", about)
            .column("Kernel", &rows, |it| Cell::Kernel(it.name.clone()))
            .column("Total", &rows, |it| Cell::time(it.total_ns))
            .column("Occupancy", &rows, |it| Cell::fraction(it.occupancy))
            .column("Limited by", &rows, |it| {
                Cell::words(it.occupancy_limiter.as_ref())
            })
            .column("Blocks/SM", &rows, blocks)
            .column("Grid", &rows, |it| size(it.grid))
            .column("Block", &rows, |it| size(it.block))
            .column("Registers", &rows, |it| Cell::count(it.registers))
            .column("Shared", &rows, |it| Cell::bytes(it.shared_memory))
            .leaving_out(self.kernels.left_out)
    }

    pub(super) fn copy_table(&self) -> Table {
        let rows = &self.copies;
        let kind = |kind: &str, pageable| match pageable {
            Some(true) => format!("{kind}, pageable"),
            Some(false) => format!("{kind}, pinned"),
            None => kind.to_owned(),
        };
        Table::new("Copies", "")
            .column("Copy", rows, |it| Cell::Text(kind(&it.kind, it.pageable)))
            .column("Calls", rows, |it| Cell::count(it.copies))
            .column("Total", rows, |it| Cell::time(it.total_ns))
            .column("Bytes", rows, |it| Cell::bytes(it.bytes))
            .column("Bandwidth", rows, |it| {
                Cell::figure(it.bytes_per_s, |it| metric(it, "B/s"))
            })
            .noting(self.device_caveats())
    }

    pub(super) fn sync_table(&self) -> Table {
        let rows = &self.syncs.rows;
        Table::new(
            "Blocking syncs",
            "Calls in which the host waited for the device.",
        )
        .column("Call", rows, |it| Cell::Text(it.call.clone()))
        .column("Under", rows, |it| {
            Cell::words(it.outer_op.as_ref().or(it.op.as_ref()))
        })
        .column("Calls", rows, |it| Cell::count(it.calls))
        .column("Total", rows, |it| Cell::time(it.total_ns))
        .column("Longest", rows, |it| Cell::time(it.max_ns))
        .leaving_out(self.syncs.left_out)
    }

    pub(super) fn memory_table(&self) -> Table {
        let rows = &self.memory_peaks.rows;
        Table::new(
            "Memory peaks",
            "Of PyTorch's allocators. Reserved memory includes their caches.",
        )
        .column("Memory", rows, |it| {
            Cell::Text(self.place(it.rank, it.device))
        })
        .column("Peak in", rows, |it| Cell::words(it.op.as_ref()))
        .column("Step", rows, |it| {
            it.step.map_or(Cell::Unknown, Cell::number)
        })
        .column("Allocated", rows, |it| Cell::bytes(it.peak_allocated_bytes))
        .column("Reserved", rows, |it| Cell::bytes(it.peak_reserved_bytes))
        .column("Capacity", rows, |it| Cell::bytes(it.capacity_bytes))
        .column("Allocations", rows, |it| Cell::count(it.allocations))
        .leaving_out(self.memory_peaks.left_out)
    }

    pub(super) fn rank_table(&self) -> Table {
        let rows = &self.ranks.rows;
        let step = |rank: &Rank| Cell::figure(rank.steps.as_ref().map(|it| it.median_ns), duration);
        let fetching = |rank: &Rank| match &rank.host {
            Some(host) => Cell::share(host.dataloader_ns, host.covered_ns),
            None => Cell::Unknown,
        };
        let about = "Shares of the time from a rank's first device work to its last.";
        let table = Table::new("Ranks", about)
            .column("Rank", rows, |rank| Cell::number(rank.rank))
            .column("Steps", rows, |rank| {
                Cell::count(rank.steps.as_ref().map(|it| it.steps))
            })
            .column("Median step", rows, step);
        with_shares(table, rows, |rank| rank.device.as_ref())
            .column("DataLoader", rows, fetching)
            .noting(self.device_caveats())
            .leaving_out(self.ranks.left_out)
    }

    pub(super) fn device_table(&self) -> Table {
        let rows = &self.devices.rows;
        let about = "Latency runs from a launch to the start of its work. Queue depth is the earlier \
            work that a launch finds unfinished: near 0, the host is late.";
        let table = Table::new("Devices", about)
            .column("Device", rows, |it| {
                Cell::Text(self.place(it.rank, Some(it.device)))
            })
            .column("Name", rows, |it| Cell::words(it.name.as_ref()));
        with_shares(table, rows, |it| Some(&it.time))
            .column("Median latency", rows, |it| {
                Cell::figure(
                    it.launches.as_ref().map(|it| it.median_latency_ns),
                    duration,
                )
            })
            .column("Queue depth", rows, |it| {
                let depth = it.launches.as_ref().map(|it| it.mean_queue_depth);
                Cell::figure(depth, |depth| format!("{depth:.1}"))
            })
            .noting(self.device_caveats())
            .noting(self.link_caveats())
            .leaving_out(self.devices.left_out)
    }

    /// `GPU 0`, or `rank 3, host`.
    pub(super) fn place(&self, rank: i32, device: Option<i32>) -> String {
        let place = device.map_or("host".to_owned(), |it| format!("{} {it}", self.unit()));
        match self.rank_count() {
            ..=1 => place,
            _ => format!("rank {}, {place}", count(rank.into())),
        }
    }
}

fn with_shares<R>(table: Table, rows: &[R], time: fn(&R) -> Option<&DeviceTime>) -> Table {
    let share = |part: fn(&DeviceTime) -> (i64, i64)| {
        move |row: &R| {
            time(row)
                .map(part)
                .map_or(Cell::Unknown, |(a, b)| Cell::share(a, b))
        }
    };
    table
        .column("Compute", rows, share(|it| (it.compute_ns, it.span_ns)))
        .column(
            "Comm. only",
            rows,
            share(|it| (it.exposed_communication_ns, it.span_ns)),
        )
        .column(
            "Copies only",
            rows,
            share(|it| (it.exposed_memory_ns, it.span_ns)),
        )
        .column("Idle", rows, share(|it| (it.idle_ns, it.span_ns)))
        .column(
            "Overlap",
            rows,
            share(|it| (it.overlap_ns, it.communication_ns)),
        )
}
