//! The table of strings that events refer to.

use std::hash::BuildHasher;

use hashbrown::HashTable;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::event::NameId;

/// What stands for a name that the table had no room for.
pub const OVERFLOW: &str = "(too many names)";

const ROOM_BYTES: usize = 8 << 20;
/// A shorter name counts as this, which bounds what is spent on names besides their text.
const LEAST_BYTES: usize = 12;
/// In a table of the default size, with its reserve and [`OVERFLOW`].
pub const MAX_NAMES: usize = ROOM_BYTES / 4 * 5 / LEAST_BYTES + 2;
/// With this many names of one pattern in the reserve, the job is numbering them.
const MAX_PER_PATTERN: u16 = 1024;

/// Gives each distinct string one [`NameId`], which stays valid for good.
///
/// A job can make up names without end, so the table is bounded. Beyond its room it has a reserve
/// of a quarter as much. There the members of a large family (`step 1`, `step 2`, ...) share their
/// pattern (`step #`), which leaves it to new operators and kernels. After that, new names become
/// [`OVERFLOW`].
#[derive(Debug)]
pub struct Names {
    ids: HashTable<NameId>,
    texts: Texts,
    /// How many names in the reserve have each pattern, by the pattern's hash.
    families: FxHashMap<u32, u16>,
    bytes: usize,
    room: usize,
    replaced: u64,
}

/// Every name, end to end.
#[derive(Debug)]
struct Texts {
    all: String,
    /// Where each starts, and where the last ends.
    bounds: Vec<u32>,
}

impl Texts {
    fn get(&self, NameId(id): NameId) -> &str {
        &self.all[self.bounds[id as usize] as usize..self.bounds[id as usize + 1] as usize]
    }

    fn push(&mut self, text: &str) -> NameId {
        if self.all.capacity() - self.all.len() < text.len() {
            // Doubling would waste megabytes.
            self.all.reserve_exact(text.len() + self.all.len() / 8);
        }
        self.all.push_str(text);
        self.bounds.push(self.all.len() as u32);
        NameId(self.bounds.len() as u32 - 2)
    }
}

impl Default for Names {
    fn default() -> Self {
        Self::with_room(ROOM_BYTES)
    }
}

impl Names {
    /// Keeps `room` bytes of names as they are, whatever they are.
    pub fn with_room(room: usize) -> Self {
        Self {
            ids: HashTable::new(),
            texts: Texts {
                all: String::new(),
                bounds: vec![0],
            },
            families: FxHashMap::default(),
            bytes: 0,
            room,
            replaced: 0,
        }
    }

    /// Equal for tables that were given the same names in the same order.
    pub fn fingerprint(&self) -> u64 {
        FxBuildHasher.hash_one(&self.texts.all)
    }

    pub fn intern(&mut self, text: &str) -> NameId {
        if let Some(id) = self.try_intern(text) {
            return id;
        }
        self.replaced += 1;
        let pattern = pattern(text);
        let is_shared =
            self.is_numbered(&pattern) && (self.find(&pattern).is_some() || self.fits(&pattern));
        let stand_in = if is_shared { &pattern } else { OVERFLOW };
        self.find(stand_in).unwrap_or_else(|| self.add(stand_in))
    }

    /// Interns exactly `text`, if there is room for it.
    pub fn try_intern(&mut self, text: &str) -> Option<NameId> {
        if let Some(id) = self.find(text) {
            return Some(id);
        }
        if self.bytes + text.len() > self.room {
            let pattern = pattern(text);
            if !self.fits(text) || self.is_numbered(&pattern) {
                return None;
            }
            *self.families.entry(hash(&pattern) as u32).or_default() += 1;
        }
        Some(self.add(text))
    }

    pub fn get(&self, id: NameId) -> &str {
        self.texts.get(id)
    }

    /// How often [`Self::intern`] has put another text in a name's place since the last call.
    pub fn take_replaced(&mut self) -> u64 {
        std::mem::take(&mut self.replaced)
    }

    fn fits(&self, text: &str) -> bool {
        self.bytes + text.len() <= self.room + self.room / 4
    }

    fn is_numbered(&self, pattern: &str) -> bool {
        self.families.get(&(hash(pattern) as u32)) >= Some(&MAX_PER_PATTERN)
    }

    fn find(&self, text: &str) -> Option<NameId> {
        let found = self.ids.find(hash(text), |&id| self.get(id) == text);
        found.copied()
    }

    fn add(&mut self, text: &str) -> NameId {
        self.bytes += text.len().max(LEAST_BYTES);
        let id = self.texts.push(text);
        let rehash = |&id: &NameId| hash(self.texts.get(id));
        self.ids.insert_unique(hash(text), id, rehash);
        id
    }
}

fn hash(text: &str) -> u64 {
    FxBuildHasher.hash_one(text)
}

/// `text` with `#` for each word that holds a digit. A mangled C++ name is its own pattern.
fn pattern(text: &str) -> String {
    if text.starts_with("_Z") {
        return text.to_owned();
    }
    let is_separator = |c: char| !c.is_ascii_alphanumeric();
    let mut pattern = String::with_capacity(text.len());
    for piece in text.split_inclusive(is_separator) {
        let word = piece.trim_end_matches(is_separator);
        let numbered = word.bytes().any(|byte| byte.is_ascii_digit());
        pattern.push_str(if numbered { "#" } else { word });
        pattern.push_str(&piece[word.len()..]);
    }
    pattern
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip(names: &mut Names, text: &str) -> String {
        let id = names.intern(text);
        names.get(id).to_owned()
    }

    #[test]
    fn eight_megabytes_of_short_names_are_kept() {
        let mut names = Names::default();
        for number in 0..(8 << 20) / 12 {
            let name = format!("name {number:07}");
            assert_eq!(round_trip(&mut names, &name), name);
        }
    }

    #[test]
    fn endless_numbered_names_leave_room_for_others() {
        let mut names = Names::default();
        for step in 0..800_000 {
            names.intern(&format!("step {step} é"));
        }
        assert_eq!(names.take_replaced() as usize + names.ids.len(), 800_001);
        assert_eq!(round_trip(&mut names, "step 7 é"), "step 7 é");
        assert_eq!(round_trip(&mut names, "step 999999 é"), "step # é");
        for new in ["aten::conv2d", "_Z4gemmILi128EEvv", "triton_poi_fused_3"] {
            assert_eq!(round_trip(&mut names, new), new);
        }
    }

    #[test]
    fn a_full_table_keeps_its_names_and_stops_growing() {
        let mut names = Names::default();
        let mut rng = fastrand::Rng::with_seed(1);
        let first = names.intern("aten::mm");
        let mut last = first;
        for _ in 0..20_000 {
            last = names.intern(&(0..1000).map(|_| rng.alphabetic()).collect::<String>());
        }
        assert_eq!(names.get(last), OVERFLOW);
        assert_eq!(names.intern("aten::mm"), first);
        assert!(names.texts.all.len() <= ROOM_BYTES / 4 * 5 + OVERFLOW.len());
    }
}
