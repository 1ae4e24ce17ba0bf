//! What holds for the verdict on any report.

use fastrand::Rng;

use super::tests::{job, with_host};
use super::*;
use crate::facts::{Category, IdleCause, Straggler};

#[rustfmt::skip]
const CAUSES: [&str; 14] = [
    "dataloader", "sync", "launch_bound", "slow_call", "python", "host_ops", "gc", "gil", "io",
    "communication", "unknown: asleep", "unknown: queued", "unknown: no launch", "between_steps",
];

/// Percentages that add up to 100. Some are large, and some are 0.
fn split<const N: usize>(rng: &mut Rng) -> [i64; N] {
    let mut left = 100;
    let mut parts = [0; N].map(|_| {
        let part = rng.i64(0..=left);
        left -= part;
        part
    });
    parts[0] += left;
    rng.shuffle(&mut parts);
    parts
}

fn any_report(rng: &mut Rng) -> Report {
    let [compute, communication, copies, _] = split(rng);
    let [input, sync, ops, _] = split(rng);
    let mut report = with_host(job(compute, communication, copies), input, sync, ops);
    let kernel_ns = report.categories[0].total_ns;
    report.categories[0].tensor_core_ns = rng.i64(0..=kernel_ns);
    report.categories.push(Category {
        category: "elementwise".into(),
        total_ns: rng.i64(0..=2 * kernel_ns),
        ..Category::default()
    });
    report.launches.as_mut().unwrap().mean_queue_depth = 50.0 * rng.f64();
    let time = report.devices.rows[0].in_steps.as_mut().unwrap();
    time.starved_ns = Some(rng.i64(0..=time.idle_ns));
    match rng.u8(..4) {
        0 => {
            (report.device, report.devices.rows) = (None, Vec::new());
            report.host.as_mut().unwrap().sync_ns = None;
        }
        1 => {
            let [compute, communication, _] = split(rng);
            let mut other = job(compute, communication, 0);
            (other.ranks.rows[0].rank, other.devices.rows[0].rank) = (1, 1);
            report.ranks.rows.extend(other.ranks.rows);
            report.devices.rows.extend(other.devices.rows);
        }
        2 => {
            report.devices.rows.push(report.devices.rows[0].clone());
            let busy = compute + communication + copies;
            report.ranks.rows[0].device = job(rng.i64(busy..=100), 0, 0).device;
        }
        _ => {}
    }
    let idle = Basis::of(&report).map_or(1.0, |it| it.share(it.time.idle_ns));
    if rng.bool() {
        let causes = CAUSES.iter().zip(split::<14>(rng)).map(|(label, percent)| {
            let (cause, detail) = label.split_once(": ").unzip();
            IdleCause {
                cause: cause.unwrap_or(label).to_owned(),
                detail: detail.map(str::to_owned),
                share: idle * percent as f64 / 100.0,
                ..IdleCause::default()
            }
        });
        report.idle_causes = causes.filter(|it| it.share > 0.0).collect();
        (report.idle_causes).sort_by(|a, b| b.share.total_cmp(&a.share));
    }
    let stragglers = (0..rng.i32(0..6)).map(|rank| Straggler {
        rank,
        delay_share: Some(rng.f64().powi(3)),
        doing: rng
            .choice(["dataloader", "asleep", "compute"])
            .map(str::to_owned),
        ..Straggler::default()
    });
    report.stragglers.rows = stragglers.collect();
    report
}

#[test]
fn the_parts_add_up_and_no_time_is_at_stake_twice() {
    for seed in 0..5000 {
        let verdict = Verdict::of(&any_report(&mut Rng::with_seed(seed)));
        let whole: f64 = verdict.parts.iter().map(|it| it.share).sum();
        assert!((whole - 1.0).abs() < 1e-9, "{seed}: {verdict:#?}");
        for (place, advice) in verdict.advice.iter().enumerate() {
            let same = verdict.advice.iter().filter(|it| it.part == advice.part);
            let at_stake: f64 = same.filter_map(|it| it.share).sum();
            let mut parts = verdict.parts.iter();
            let part = parts.find(|it| Some(&it.name) == advice.part.as_ref());
            let share = part.map_or(0.0, |it| it.share);
            assert!(at_stake <= share + 1e-9, "{seed}: {verdict:#?}");
            let repeats =
                |it: &Advice| it.text.contains(&advice.text) || advice.text.contains(&it.text);
            assert!(
                !verdict.advice[..place].iter().any(repeats),
                "{seed}: {verdict:#?}"
            );
        }
    }
}
