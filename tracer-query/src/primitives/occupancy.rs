//! `occupancy(compute_capability, threads, registers, shared_memory)` and `occupancy_limiter(...)`:
//! the share of a multiprocessor's warps that a kernel's blocks can fill, and what stops more.

use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray, Float64Array, StringViewArray};
use datafusion::arrow::datatypes::DataType::{self, Float64, Int64, Utf8View};
use datafusion::arrow::datatypes::Int64Type;
use datafusion::logical_expr::ScalarUDF;

use super::function::declare;

const WARP: u64 = 32;
const REGISTERS: u64 = 64 << 10;
/// A warp's registers are handed out in units of this many.
const REGISTER_UNIT: u64 = 256;

type Occupancy = (f64, &'static str);

/// How many warps and blocks a multiprocessor holds, and its shared memory in KiB.
fn limits(compute_capability: &str) -> Option<(u64, u64, u64)> {
    Some(match compute_capability {
        "5.0" | "6.0" => (64, 32, 64),
        "5.2" | "6.1" | "7.0" | "7.2" => (64, 32, 96),
        "7.5" => (32, 16, 64),
        "8.0" => (64, 32, 164),
        "8.6" => (48, 16, 100),
        "8.7" => (48, 16, 164),
        "8.9" | "12.0" | "12.1" => (48, 24, 100),
        "9.0" | "10.0" | "10.3" => (64, 32, 228),
        "10.1" | "11.0" => (48, 24, 228),
        _ => return None,
    })
}

fn occupancy(capability: &str, threads: u64, registers: u64, shared: u64) -> Option<Occupancy> {
    let (most_warps, most_blocks, shared_kib) = limits(capability)?;
    if !(1..=1024).contains(&threads) || registers > 256 {
        return None;
    }
    let warps = threads.div_ceil(WARP);
    // Each scheduler has its own part of the registers.
    let schedulers = if capability == "6.0" { 2 } else { 4 };
    let of_warp = (registers * WARP).next_multiple_of(REGISTER_UNIT);
    let by_registers = (REGISTERS / schedulers).checked_div(of_warp);
    // From Ampere on, the driver takes 1 KiB of each block's for itself.
    let of_block = match capability.split_once('.')? {
        ("5" | "6" | "7", _) => shared.next_multiple_of(256),
        _ => (shared + 1024).next_multiple_of(128),
    };
    let bounds = [
        (Some(most_warps / warps), "warps"),
        (by_registers.map(|it| it * schedulers / warps), "registers"),
        ((shared_kib << 10).checked_div(of_block), "shared memory"),
        (Some(most_blocks), "blocks"),
    ];
    let bounds = bounds.into_iter().filter_map(|(it, by)| Some((it?, by)));
    // The kernel did run, so no room for one block means that the figures are not its own.
    let (blocks, limiter) = bounds.min_by_key(|it| it.0).filter(|it| it.0 > 0)?;
    Some(((blocks * warps) as f64 / most_warps as f64, limiter))
}

pub(super) fn functions() -> [ScalarUDF; 2] {
    [
        function::<_, Float64Array>("occupancy", Float64, |it| it.0),
        function::<_, StringViewArray>("occupancy_limiter", Utf8View, |it| it.1),
    ]
}

fn function<T: 'static, A>(name: &str, returns: DataType, part: fn(Occupancy) -> T) -> ScalarUDF
where
    A: FromIterator<Option<T>> + Array + 'static,
{
    let takes = [Utf8View, Int64, Int64, Int64];
    declare(name, &takes, returns, move |arrays| {
        let number = |argument: usize, row| {
            let column = arrays[argument].as_primitive::<Int64Type>();
            u64::try_from(column.is_valid(row).then(|| column.value(row))?).ok()
        };
        let answers = (arrays[0].as_string_view().iter().zip(0..)).map(|(capability, row)| {
            let [threads, registers, shared] = [1, 2, 3].map(|argument| number(argument, row));
            occupancy(capability?, threads?, registers?, shared?).map(part)
        });
        Ok(Arc::new(answers.collect::<A>()))
    })
}
