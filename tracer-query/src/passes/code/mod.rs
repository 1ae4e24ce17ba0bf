//! Where in the job's code the time goes: by layer, by line, and in the steps that stand out.
//!
//! All of these stand on `timeline`, which gives each instant of a thread a place.

pub(super) mod compilations;
pub(super) mod graph_kernels;
pub(super) mod layers;
mod siblings;
pub(super) mod sites;
pub(super) mod slow_steps;
pub(super) mod timeline;

use anyhow::Result;
use rustc_hash::FxHashMap;

use self::sites::Sites;
use self::timeline::{Event, Place};

use super::rank::Rank;
use super::step_lookup::StepLookup;
use crate::parts::Snapshot;

/// What a [`Cost`] is the time of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    /// Self time, on the device if there is one.
    Layer,
    LineOnHost,
    LineOnDevice,
}

pub struct Cost {
    pub subject: Subject,
    pub name: String,
    pub group: usize,
    pub ns: i64,
}

/// One rank's time, summed by the groups that its steps are in. The second argument of `group_of`
/// says whether the time is a device's.
pub fn costs(
    trace: &Snapshot,
    rank: i32,
    group_of: impl Fn(Option<i64>, bool) -> Option<usize>,
) -> Result<Vec<Cost>> {
    let rank = Rank::one(trace, rank, timeline::READS)?;
    let (sites, steps) = (Sites::read(&rank)?, rank.steps_in_order()?);
    let steps = StepLookup::of(&steps);
    let mut sums = FxHashMap::<(Place, bool, usize), i64>::default();
    let mut add = |place, step, on_device, ns| {
        if let Some(group) = group_of(step, on_device) {
            *sums.entry((place, on_device, group)).or_default() += ns;
        }
    };
    timeline::sweep(&rank, &sites, |event| {
        if let Event::Time {
            tid, place, times, ..
        } = event
        {
            let mut rest_ns = times.end - times.start;
            steps.share_of(tid, &times, |step, it| {
                rest_ns -= it.end - it.start;
                add(place, Some(step.step), false, it.end - it.start);
            });
            if rest_ns > 0 {
                add(place, None, false, rest_ns);
            }
        }
    })?;
    timeline::work(&rank, &sites, |place, step, ns| {
        place.into_iter().for_each(|it| add(it, step, true, ns));
    })?;
    let (mut costs, has_device) = (Vec::new(), rank.work().next().is_some());
    for ((place, on_device, group), ns) in sums {
        let mut push = |subject, name| {
            costs.push(Cost {
                subject,
                name,
                group,
                ns,
            })
        };
        if let Some(layer) = place.layer(&sites).filter(|_| on_device == has_device) {
            let direction = if place.is_backward { ", backward" } else { "" };
            push(Subject::Layer, sites.layers[layer].label() + direction);
        }
        // Two runs may have their code in different folders.
        if let Some(line) = place.line(&sites).and_then(|it| it.rsplit('/').next()) {
            let subject = if on_device {
                Subject::LineOnDevice
            } else {
                Subject::LineOnHost
            };
            push(subject, line.to_owned());
        }
    }
    Ok(costs)
}
