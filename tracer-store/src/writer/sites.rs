//! Gives each distinct site one id and one row.

use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroU32;

use arrow::array::ArrayRef;
use rustc_hash::FxHashMap;

use super::Writer;
use super::arrays::{optional_ints, texts};
use super::columns::{Row, Shared};
use crate::Table;
use crate::losses::Loss;
use crate::rows::Label;
use crate::sites::{Site, SiteId};

/// Beyond this many, sites lose their stacks, which makes most of them one.
const MAX_STACKS: usize = 50_000;
const MAX_SITES: usize = 250_000;

/// By their hashes, so that the texts need not be kept.
#[derive(Default)]
pub struct KnownSites {
    hasher: RandomState,
    ids: FxHashMap<u64, SiteId>,
}

impl Writer {
    pub(super) fn intern(&mut self, mut site: Site) -> Option<SiteId> {
        let KnownSites { hasher, ids } = &mut self.known_sites;
        let mut hash = hasher.hash_one(&site);
        if ids.len() >= MAX_STACKS && !ids.contains_key(&hash) {
            site.stack = None;
            hash = hasher.hash_one(&site);
        }
        if let Some(&id) = ids.get(&hash) {
            return Some(id);
        }
        let count = ids.len();
        self.lost(Loss::SiteDropped, (count >= MAX_STACKS).into());
        let id =
            (count < MAX_SITES).then(|| SiteId(NonZeroU32::MIN.saturating_add(count as u32)))?;
        self.known_sites.ids.insert(hash, id);
        self.tables.sites.push((id, site), &self.shared);
        Some(id)
    }
}

impl Row for (SiteId, Site) {
    const TABLE: Table = Table::Sites;
    const BYTES: usize = 4096;

    fn columns(rows: &[Self], _: u64, shared: &Shared) -> Vec<ArrayRef> {
        let layers = |it: &Site| serde_json::to_string(&it.layers).ok();
        vec![
            optional_ints(rows, |&(id, _)| shared.site_id(Some(id))),
            texts(rows, |(_, it)| it.source_line.as_ref()),
            texts(rows, |(_, it)| it.function.as_ref()),
            texts(rows, |(_, it)| Some(&it.layers.last()?.layer.model)),
            texts(rows, |(_, it)| Some(&it.layers.last()?.layer.name)),
            texts(rows, |(_, it)| it.module()),
            texts(rows, |(_, it)| it.layers.first().and(layers(it))),
            texts(rows, |(_, it)| it.activity.map(Label::text)),
            texts(rows, |(_, it)| it.compiled.as_ref()),
            texts(rows, |(_, it)| it.stack.as_ref()),
        ]
    }
}
