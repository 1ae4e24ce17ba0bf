//! A rank's table of sites, with a number for each layer.

use std::hash::BuildHasher;
use std::rc::Rc;

use anyhow::Result;
use rustc_hash::{FxBuildHasher, FxHashMap};
use tracer_store::Table;
use tracer_store::rows::Label;
use tracer_store::sites::{self as stored, Activity, Layer};

use crate::passes::rank::Rank;

pub(in crate::passes) struct Site {
    pub id: i64,
    pub line: Option<Rc<str>>,
    /// Outermost first, each with a hash of the frames that call it.
    pub calls: Vec<(usize, u64)>,
    pub activity: Option<Activity>,
    pub compiled: Option<Rc<str>>,
    /// Whether a thread that sleeps there waits for autograd's.
    pub runs_backward: bool,
    /// Whether it is inside a DataLoader's call of its dataset.
    pub is_fetching: bool,
    /// Whether its outer frames are missing.
    pub is_cut: bool,
}

#[derive(Default)]
pub(in crate::passes) struct Sites {
    pub all: Vec<Site>,
    pub layers: Vec<Layer>,
    /// For each layer, the name that its repeats share, and the layer that was first seen to call it.
    pub families: Vec<String>,
    pub callers: Vec<Option<usize>>,
    by_id: FxHashMap<i64, u32>,
    /// The functions in which compiled code resumes, by `file:line`.
    pub graph_breaks: FxHashMap<String, String>,
}

impl Sites {
    pub fn read(rank: &Rank) -> Result<Self> {
        const TEXTS: [&str; 5] = ["source_line", "layers", "activity", "compiled", "stack"];
        let (mut sites, mut numbers) = (Self::default(), FxHashMap::default());
        rank.scan(Table::Sites, &[&TEXTS[..], &["id"]].concat(), |it| {
            let (ids, texts) = (it.integers("id"), TEXTS.map(|name| it.text(name)));
            for row in 0..it.len() {
                let [line, layers, activity, compiled, stack] =
                    texts.each_ref().map(|it| it.get(row));
                let frames: Vec<_> = stack.split(';').collect();
                let mut caller = None;
                let calls = stored::Site::layers_from(layers).into_iter().map(|call| {
                    let callers = FxBuildHasher.hash_one(&frames[..call.depth.min(frames.len())]);
                    let number = numbers
                        .entry(call.layer)
                        .or_insert_with_key(|layer: &Layer| {
                            let outer = caller.filter(|&it: &usize| sites.callers[it].is_some());
                            sites
                                .families
                                .push(family(layer, outer.map(|it| &*sites.families[it])));
                            sites.callers.push(caller);
                            sites.layers.push(layer.clone());
                            sites.layers.len() - 1
                        });
                    caller = Some(*number);
                    (*number, callers)
                });
                let known = |text: &str| (!text.is_empty()).then(|| text.into());
                let site = Site {
                    id: ids.value(row),
                    line: known(line),
                    calls: calls.collect(),
                    activity: Activity::from_text(activity),
                    compiled: known(compiled),
                    is_fetching: stack.contains("utils/data/_utils/fetch.py"),
                    is_cut: stack.starts_with(stored::CUT),
                    runs_backward: frames.last().is_some_and(|it| it.contains("run_backward")),
                };
                sites.graph_breaks.extend(
                    frames
                        .iter()
                        .chain([&compiled])
                        .filter_map(|it| graph_break(it)),
                );
                sites.by_id.insert(site.id, sites.all.len() as u32);
                sites.all.push(site);
            }
        })?;
        Ok(sites)
    }

    #[inline]
    pub fn find(&self, id: Option<i64>) -> Option<u32> {
        self.by_id.get(&id?).copied()
    }

    #[inline]
    pub fn get(&self, site: u32) -> &Site {
        &self.all[site as usize]
    }
}

/// `h.*.mlp` or, for torch.profiler's names, which only count a class, `Block_*/Linear_*`.
fn family(layer: &Layer, outer: Option<&str>) -> String {
    let is_number = |part: &str| !part.is_empty() && part.bytes().all(|it| it.is_ascii_digit());
    if layer
        .name
        .rsplit_once('_')
        .is_some_and(|it| it.0 == layer.class && is_number(it.1))
    {
        return outer.map_or(String::new(), |it| format!("{it}/")) + &layer.class + "_*";
    }
    let parts = layer
        .name
        .split('.')
        .map(|it| if is_number(it) { "*" } else { it });
    Vec::from_iter(parts).join(".")
}

/// Dynamo names the rest of a function after the line at which its graph broke.
fn graph_break(frame: &str) -> Option<(String, String)> {
    let (_, rest) = frame.rsplit_once("torch_dynamo_resume_in_")?;
    let (name, place) = rest.split_once(" (")?;
    let ((function, line), (file, _)) = (name.rsplit_once("_at_")?, place.rsplit_once(':')?);
    Some((format!("{file}:{line}"), function.to_owned()))
}
