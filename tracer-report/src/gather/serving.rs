//! A server's steps by phase, and its devices' time while it has work.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;
use tracer_query::engine::Engine;

use super::first::{MOST_RANKS, first};
use super::times::{Key, keyed};
use crate::facts::{DeviceTime, Listed, Serving};

pub(crate) fn phases(engine: &Engine) -> Result<Listed<Serving>> {
    let any = "SELECT rank FROM steps WHERE tid IS NOT NULL OR phase IS NOT NULL LIMIT 1";
    if engine.fetch::<Value>(any)?.is_empty() {
        return Ok(Listed::default());
    }
    first(
        engine,
        "SELECT * FROM serving",
        "rank, phase DESC NULLS LAST",
        MOST_RANKS,
    )
}

/// In the steps and between them, less the waits for work.
pub(super) fn device_times(engine: &Engine) -> Result<BTreeMap<Key, DeviceTime>> {
    #[derive(Deserialize)]
    struct Waiting {
        in_steps_ns: i64,
    }
    let mut times: BTreeMap<_, DeviceTime> = keyed(engine, "SELECT * FROM served_times")?;
    if times.is_empty() {
        return Ok(times);
    }
    let waits = "SELECT * FROM cause_totals WHERE cause = 'waiting'";
    for (key, Waiting { in_steps_ns: ns }) in keyed(engine, waits)? {
        if let Some(time) = times.get_mut(&key) {
            let ns = ns.min(time.idle_ns);
            (time.span_ns, time.idle_ns) = (time.span_ns - ns, time.idle_ns - ns);
            time.starved_ns = time.starved_ns.map(|it| (it - ns).max(0));
        }
    }
    Ok(times)
}
