//! Interning: a string is written once, and events give its number.

use std::mem;

use rustc_hash::FxHashMap;

use super::protos::{InternedData, InternedString};

/// Past this much text, a table starts afresh. Its strings then come again under new numbers.
const MAX_BYTES: usize = 16 << 20;
const BYTES_PER_ENTRY: usize = 64;

#[derive(Default)]
pub(super) struct Strings {
    pub(super) categories: Table,
    pub(super) names: Table,
    pub(super) keys: Table,
    pub(super) values: Table,
}

impl Strings {
    /// The strings that have been given a number since the last call.
    pub(super) fn take_new(&mut self) -> Option<InternedData> {
        let tables = [&self.categories, &self.names, &self.keys, &self.values];
        let any = tables.iter().any(|table| !table.new.is_empty());
        any.then(|| InternedData {
            event_categories: mem::take(&mut self.categories.new),
            event_names: mem::take(&mut self.names.new),
            debug_annotation_names: mem::take(&mut self.keys.new),
            debug_annotation_string_values: mem::take(&mut self.values.new),
        })
    }
}

#[derive(Default)]
pub(super) struct Table {
    known: FxHashMap<String, u64>,
    bytes: usize,
    last: u64,
    new: Vec<InternedString>,
}

impl Table {
    pub(super) fn number(&mut self, text: &str) -> u64 {
        if let Some(&iid) = self.known.get(text) {
            return iid;
        }
        if self.bytes > MAX_BYTES {
            self.known.clear();
            self.bytes = 0;
        }
        self.bytes += text.len() + BYTES_PER_ENTRY;
        self.last += 1;
        let (iid, text) = (self.last, text.to_owned());
        self.known.insert(text.clone(), iid);
        self.new.push(InternedString { iid, text });
        iid
    }
}
