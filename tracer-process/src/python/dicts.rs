//! Reads an object's attributes and a dict's items from a running interpreter.

use super::Objects;

const TYPE_FLAGS: u64 = 168;
const TYPE_DICT_OFFSET: u64 = 288;
/// From 3.11, such an object has its dict in front of it.
const HAS_MANAGED_DICT: u64 = 1 << 4;
const MANAGED_DICT: i64 = -24;
const DICT_KEYS: u64 = 32;
const MAX_ITEMS: u64 = 1 << 16;

impl Objects {
    /// One that is in the object's `__dict__`, which Python must have been asked for once.
    pub fn attribute(&self, object: u64, name: &str) -> Option<u64> {
        let class = self.type_of(object)?;
        let offset = match self.word(class, TYPE_FLAGS)? & HAS_MANAGED_DICT {
            1.. if self.layout.minor >= 11 => MANAGED_DICT.cast_unsigned(),
            _ => self.word(class, TYPE_DICT_OFFSET)?,
        };
        let dict = self
            .word(object, offset)
            .filter(|it| offset != 0 && it % 8 == 0)?;
        let has_length = |key| self.length(key, name.len() as u64) == Some(name.len());
        let mut entries = self.entries(dict)?.into_iter();
        let found =
            entries.find(|it| has_length(it.0) && self.string(it.0).as_deref() == Some(name));
        found.map(|it| it.1)
    }

    /// Those whose keys are strings.
    pub fn items(&self, dict: u64) -> Vec<(String, u64)> {
        let entries = self.entries(dict).into_iter().flatten();
        Vec::from_iter(entries.filter_map(|(key, value)| Some((self.string(key)?, value))))
    }

    fn entries(&self, dict: u64) -> Option<Vec<(u64, u64)>> {
        let [keys, values]: [u64; 2] = self.memory.read(dict.wrapping_add(DICT_KEYS))?;
        let head: [u64; 5] = self.memory.read(keys)?;
        // Where the entries are, how many, and how many words each has. It ends with key and value.
        let (start, count, width) = if self.layout.minor >= 11 {
            let [_, log_index_bytes, kind, ..] = head[1].to_le_bytes();
            let indices = 1_u64.checked_shl(log_index_bytes.into())?;
            (
                indices.checked_add(32)?,
                head[3],
                if kind == 0 { 3 } else { 2 },
            )
        } else {
            let index_bytes = [0xff, 0xffff].iter().filter(|&&it| head[1] > it).count();
            ((head[1] << index_bytes).checked_add(40)?, head[4], 3)
        };
        let words = |at: u64, count: u64| {
            let bytes = self.memory.bytes(at, 8 * count as usize)?;
            Some(Vec::from_iter(
                bytes.chunks(8).map(bytemuck::pod_read_unaligned::<u64>),
            ))
        };
        let count = Some(count).filter(|&it| it <= MAX_ITEMS)?;
        let entries = words(keys.wrapping_add(start), count * width)?;
        let entries = entries
            .chunks(width as usize)
            .map(|it| (it[it.len() - 2], it[it.len() - 1]));
        let mut entries: Vec<_> = entries.collect();
        // Instances of one class share their keys, and keep their values apart.
        if values != 0 {
            let first = values.wrapping_add(if self.layout.minor >= 13 { 8 } else { 0 });
            (entries.iter_mut().zip(words(first, count)?))
                .for_each(|(entry, value)| entry.1 = value);
        }
        entries.retain(|it| it.0 != 0 && it.1 != 0);
        Some(entries)
    }
}
