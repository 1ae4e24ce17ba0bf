//! Numbers for strings, so that rows can be grouped without comparing text.

use std::rc::Rc;

use datafusion::arrow::array::Array;
use rustc_hash::FxHashMap;

use crate::parts::Text;

pub(super) type Name = u32;

#[derive(Default)]
pub(super) struct Names {
    texts: Vec<Rc<str>>,
    numbers: FxHashMap<Rc<str>, Name>,
}

impl Names {
    pub(super) fn number(&mut self, text: &str) -> Name {
        if let Some(&name) = self.numbers.get(text) {
            return name;
        }
        let (text, name) = (Rc::<str>::from(text), self.texts.len() as Name);
        self.texts.push(Rc::clone(&text));
        self.numbers.insert(text, name);
        name
    }

    /// The number of each distinct string of a column, by its key.
    pub(super) fn numbers(&mut self, column: &Text) -> Vec<Name> {
        let keys = 0..column.distinct.len();
        keys.map(|key| self.number(column.distinct.value(key)))
            .collect()
    }

    pub(super) fn text(&self, name: Name) -> &str {
        &self.texts[name as usize]
    }
}
