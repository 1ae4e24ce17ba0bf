//! Words for what the capture measured of its own cost.

use tracer_query::text::duration;

use super::Inflation;

/// A line for one rank's total, and one for its parts if any has a figure.
pub(crate) fn describe(rows: &[Inflation]) -> Vec<String> {
    let part = |name: &str| rows.iter().find(|row| row.part == name);
    let total = part("total");
    let mut note = total.and_then(|total| total.note.as_deref());
    let headline = match total.map(|total| (total.share, total.low, total.high)) {
        Some((Some(share), Some(low), Some(high))) => {
            let baseline = part("baseline").and_then(|baseline| baseline.step_ns);
            format!(
                "{} (95% interval {} to {}){}{}",
                percent(share),
                percent(low),
                percent(high),
                baseline.map_or(String::new(), |ns| format!(
                    " on an untraced step of {}",
                    duration(ns as f64)
                )),
                note.map_or(String::new(), |note| format!("; {note}")),
            )
        }
        _ => {
            note = note.or(rows.iter().find_map(|row| row.note.as_deref()));
            format!("unknown: {}", note.unwrap_or("not measured"))
        }
    };
    let labels = [
        ("cupti", "CUPTI"),
        ("probes", "probes"),
        ("after_detach", "after detach"),
    ];
    let parts = labels.into_iter().filter_map(|(name, label)| {
        let row = part(name)?;
        match (row.share, &row.note) {
            (Some(share), _) => Some(format!("{label} {}", percent(share))),
            (None, Some(own)) if Some(own.as_str()) != note => Some(format!("{label}: {own}")),
            (None, _) => None,
        }
    });
    let parts = parts.collect::<Vec<_>>().join(", ");
    [headline, parts]
        .into_iter()
        .filter(|line| !line.is_empty())
        .collect()
}

fn percent(share: f64) -> String {
    format!("{:+.1}%", 100.0 * share)
}
