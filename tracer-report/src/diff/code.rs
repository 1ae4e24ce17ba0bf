//! Sums a side's time by layer and by line, and finds its peaks of memory.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracer_query::engine::Engine;
use tracer_query::parts::Snapshot;
use tracer_query::passes::code::{Subject, costs};
use tracer_store::Table;

use super::steps::{Quantity, StepBatches, Steps};
use super::sweep::ByName;

#[derive(Default)]
pub(super) struct CodeTotals {
    pub(super) layers: ByName,
    pub(super) lines_on_host: ByName,
    pub(super) lines_on_device: ByName,
}

impl CodeTotals {
    /// Without `steps`, everything counts.
    pub(super) fn of(trace: &Snapshot, steps: Option<&Steps>) -> Result<Self> {
        let mut totals = Self::default();
        let mut ranks: Vec<_> = trace
            .parts(Table::Sites)?
            .iter()
            .map(|it| it.rank)
            .collect();
        ranks.dedup();
        for rank in ranks {
            let places = steps.map(|it| it.places(rank));
            let batch_of = |step: Option<i64>, on_device| {
                let place = places
                    .as_ref()
                    .map_or(Some(&StepBatches::WHOLE), |it| it.get(&step?))?;
                place.batch(if on_device {
                    Quantity::OpsAndDevice
                } else {
                    Quantity::Ops
                })
            };
            for cost in costs(trace, rank, batch_of)? {
                let list = match cost.subject {
                    Subject::Layer => &mut totals.layers,
                    Subject::LineOnHost => &mut totals.lines_on_host,
                    Subject::LineOnDevice => &mut totals.lines_on_device,
                };
                list.entry(&cost.name).add_time(cost.group, cost.ns as f64);
            }
        }
        Ok(totals)
    }
}

/// The highest over all ranks and devices.
#[derive(Debug, Serialize)]
pub(super) struct Peak {
    pub(super) name: String,
    pub(super) a_bytes: i64,
    pub(super) b_bytes: i64,
}

pub(super) type Peaks = BTreeMap<String, i64>;

pub(super) fn peaks(engine: &Engine) -> Result<Peaks> {
    #[derive(Deserialize)]
    struct Row {
        name: String,
        bytes: Option<i64>,
    }
    let rows: Vec<Row> = engine.fetch(
        "SELECT CASE WHEN device IS NULL THEN 'host, allocated' ELSE 'device, allocated' END AS name,
                max(peak_allocated_bytes) AS bytes FROM allocator_peaks GROUP BY 1
         UNION ALL SELECT 'device, reserved', max(peak_reserved_bytes) FROM allocator_peaks
         UNION ALL SELECT CASE name WHEN 'resident_bytes' THEN 'host, resident' ELSE 'device, in use' END,
                CAST(max(value) AS BIGINT) FROM counters
         WHERE name IN ('resident_bytes', 'gpu_memory_bytes') GROUP BY 1",
    )?;
    Ok(rows
        .into_iter()
        .filter_map(|it| Some((it.name, it.bytes?)))
        .collect())
}

/// Those that both sides have.
pub(super) fn compare(a: &Peaks, b: &Peaks) -> Vec<Peak> {
    let both = |(name, &a_bytes): (&String, _)| {
        let (name, b_bytes) = (name.clone(), *b.get(name)?);
        Some(Peak {
            name,
            a_bytes,
            b_bytes,
        })
    };
    a.iter().filter_map(both).collect()
}
