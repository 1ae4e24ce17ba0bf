//! A row that systrace's export lists as it was stored.

use std::collections::BTreeSet;
use std::sync::Mutex;

use bytemuck::{Pod, Zeroable};
use serde_json::Value as Json;
use tracer_store::Table;
use tracer_store::event::{NameId, Tid};
use tracer_store::names::Names;

use super::records::Thread;
use super::sorter::Record;

/// Every column of a listed table, of which the widest has this many.
const MAX_COLUMNS: usize = 16;
/// Far more distinct words than the tables of a trace hold.
const MAX_WORDS: usize = 1024;
const INTEGER: u8 = 1;
const REAL: u8 = 2;
const TEXT: u8 = 3;

/// Its values are in the order of the table's schema.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ExportedRow {
    /// Its index means nothing in a table without `tid`.
    pub thread: Thread,
    table: u64,
    values: [i64; MAX_COLUMNS],
    /// Zero for NULL.
    types: [u8; MAX_COLUMNS],
}

impl ExportedRow {
    /// `columns` are the table's.
    pub fn new(
        table: Table,
        columns: &[String],
        thread: Thread,
        row: &Json,
        names: &mut Names,
    ) -> Self {
        let place = Table::ALL.iter().position(|&it| it == table);
        let mut exported = Self {
            thread,
            table: place.unwrap_or(0) as u64,
            ..Self::zeroed()
        };
        for (index, column) in columns.iter().enumerate().take(MAX_COLUMNS) {
            (exported.types[index], exported.values[index]) = match &row[column] {
                Json::String(text) => (TEXT, names.intern(text).0.into()),
                Json::Number(number) => match number.as_i64() {
                    Some(integer) => (INTEGER, integer),
                    None => (REAL, number.as_f64().unwrap_or(0.0).to_bits() as i64),
                },
                _ => continue,
            };
        }
        exported
    }

    pub fn columns_of(table: Table) -> Vec<String> {
        let schema = table.schema();
        schema.fields().iter().map(|it| it.name().clone()).collect()
    }

    pub fn table(&self) -> Table {
        Table::ALL[self.table as usize]
    }

    pub fn tid(&self) -> Tid {
        Tid(self.thread.index)
    }

    pub fn integer(&self, index: usize) -> Option<i64> {
        (self.types[index] == INTEGER).then_some(self.values[index])
    }

    pub fn real(&self, index: usize) -> Option<f64> {
        let real = (self.types[index] == REAL).then(|| f64::from_bits(self.values[index] as u64));
        real.or(self.integer(index).map(|it| it as f64))
    }

    pub fn text<'a>(&self, index: usize, names: &'a Names) -> Option<&'a str> {
        (self.types[index] == TEXT).then(|| names.get(NameId(self.values[index] as u32)))
    }
}

impl Record for ExportedRow {
    type Key = (u32, bool);

    /// Sites come before the rows that refer to them.
    fn key(&self) -> Self::Key {
        (self.thread.slot, self.table() != Table::Sites)
    }
}

/// The writer takes these few words as constants, so each is kept for good.
pub fn word(text: &str) -> Option<&'static str> {
    static WORDS: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut words = WORDS.lock().ok()?;
    if !words.contains(text) && words.len() < MAX_WORDS {
        words.insert(String::leak(text.to_owned()));
    }
    words.get(text).copied()
}
