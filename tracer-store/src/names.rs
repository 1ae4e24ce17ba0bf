//! The table of strings that events refer to.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::event::NameId;

/// Gives each distinct string one [`NameId`].
#[derive(Debug, Default)]
pub struct Names {
    ids: FxHashMap<Arc<str>, NameId>,
    texts: Vec<Arc<str>>,
}

impl Names {
    pub fn intern(&mut self, text: &str) -> NameId {
        if let Some(&id) = self.ids.get(text) {
            return id;
        }
        let id = NameId(self.texts.len() as u32);
        let text = Arc::<str>::from(text);
        self.ids.insert(Arc::clone(&text), id);
        self.texts.push(text);
        id
    }

    pub fn get(&self, id: NameId) -> &str {
        &self.texts[id.0 as usize]
    }
}
