//! Finds the layer that stands out among the repeats of a block.

use std::collections::BTreeMap;
use std::iter::successors;

use super::layers::LayerTime;
use super::sites::Sites;
use crate::passes::rows::{Layout, Rows};

/// `usual_ns` is the median of the `siblings`, and `source_line` the line with most of the excess.
pub(super) const ODD: Layout = Layout::view(
    "odd_layers",
    "model layer class direction total_ns usual_ns siblings source_line",
);

/// An odd one takes this many times the median, and this much more as a share of all the time.
const LEAST_RATIO: f64 = 1.5;
const LEAST_SHARE: f64 = 0.02;
/// Among numbered layers that differ anyway, it takes this many times as long as any other.
const CLEAR_RATIO: f64 = 3.0;
/// A layer explains the one around it if it has this much of the latter's excess.
const EXPLAINS: f64 = 0.7;

struct Odd<'a> {
    layer: usize,
    direction: usize,
    usual_ns: i64,
    excess_ns: f64,
    siblings: usize,
    line: Option<&'a str>,
}

pub(super) fn odd_ones(sites: &Sites, times: &[LayerTime<'_>], all_ns: i64) -> Rows {
    let mut families = BTreeMap::<_, Vec<usize>>::new();
    for (layer, number) in sites.layers.iter().zip(0_usize..) {
        let key = (&layer.model, &sites.families[number], &layer.class);
        families.entry(key).or_default().push(number);
    }
    let mut found = Vec::new();
    for members in families.values().filter(|it| it.len() >= 3) {
        found.extend(
            [0, 1]
                .into_iter()
                .flat_map(|direction| among(members, direction, times)),
        );
    }
    found.retain(|it| it.excess_ns >= LEAST_SHARE * all_ns as f64);
    found.sort_by(|a, b| b.excess_ns.total_cmp(&a.excess_ns));

    let mut rows = Rows::new(&ODD);
    for odd in &found {
        let layer = &sites.layers[odd.layer];
        let explains = |inner: &Odd<'_>| {
            let mut callers = successors(sites.callers[inner.layer], |&it| sites.callers[it]);
            callers.any(|it| it == odd.layer)
                && inner.direction == odd.direction
                && inner.excess_ns >= EXPLAINS * odd.excess_ns
        };
        if !found.iter().any(explains) {
            rows.text(&*layer.model)
                .text(&*layer.name)
                .text(&*layer.class)
                .text(["forward", "backward"][odd.direction])
                .integers([
                    times[odd.layer].total[odd.direction],
                    odd.usual_ns,
                    odd.siblings as i64,
                ])
                .text(odd.line);
        }
    }
    rows
}

fn among<'a>(members: &[usize], direction: usize, times: &[LayerTime<'a>]) -> Vec<Odd<'a>> {
    let time = |layer: usize| times[layer].total[direction];
    let mut sorted = members.to_vec();
    sorted.sort_by_key(|&it| time(it));
    let usual = sorted[(sorted.len() - 1) / 2];
    let (usual_ns, median) = (time(usual), time(usual) as f64);
    let is_alike = |&&layer: &&usize| (time(layer) as f64 - median).abs() <= median / 3.0;
    let least_ns = match 2 * members.iter().filter(is_alike).count() > members.len() {
        true => LEAST_RATIO * median,
        false => CLEAR_RATIO * time(sorted[sorted.len() - 2]) as f64,
    };
    let odd = members
        .iter()
        .filter(|&&it| time(it) > 0 && time(it) as f64 >= least_ns);
    let odd = odd.map(|&layer| {
        let on_line =
            |layer: usize, line| times[layer].lines.get(line).map_or(0, |it| it[direction]);
        let lines = times[layer].lines.keys().copied();
        Odd {
            layer,
            direction,
            usual_ns,
            excess_ns: time(layer) as f64 - median,
            siblings: members.len() - 1,
            line: lines.max_by_key(|&line| on_line(layer, line) - on_line(usual, line)),
        }
    });
    odd.collect()
}
