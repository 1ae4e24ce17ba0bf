//! Puts records into the ring, sends each name once, and counts what does not fit.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tracer_common::sidecar::record::{MAX_TEXT_BYTES, Name, Record, Tag};
use tracer_common::sidecar::{Dropped, Header};

use crate::channel::Channel;

/// The table of names starts afresh once it holds this much text.
const MAX_NAME_TABLE_BYTES: usize = 16 << 20;

/// The ring takes one writer, so a capture makes one of these.
pub struct Writer {
    channel: Arc<Channel>,
    names: FxHashMap<Box<[u8]>, u64>,
    name_bytes: usize,
}

impl Writer {
    pub fn new(channel: Arc<Channel>) -> Self {
        Self {
            channel,
            names: FxHashMap::default(),
            name_bytes: 0,
        }
    }

    pub fn header(&self) -> &Header {
        self.channel.header()
    }

    pub fn send<R: Record>(&mut self, record: &R) -> bool {
        self.push(record, &[])
    }

    pub fn send_with_text<R: Record>(&mut self, record: &R, text: &[u8]) -> bool {
        let text = &text[..text.len().min(MAX_TEXT_BYTES)];
        let mut words = vec![0_u64; text.len().div_ceil(8)];
        bytemuck::cast_slice_mut(&mut words)[..text.len()].copy_from_slice(text);
        self.push(record, &words)
    }

    /// The id of `text`. `None` has been counted as the loss of the record that needed it.
    pub fn name(&mut self, text: &[u8]) -> Option<u64> {
        // By content, since an address can be reused for another name once a module is unloaded.
        if let Some(&id) = self.names.get(text) {
            return Some(id);
        }
        if self.name_bytes > MAX_NAME_TABLE_BYTES {
            self.names.clear();
            self.name_bytes = 0;
        }
        let id = self.names.len() as u64;
        self.send_with_text(&Name { id }, text).then(|| {
            self.names.insert(text.into(), id);
            self.name_bytes += text.len();
            id
        })
    }

    fn push<R: Record>(&mut self, record: &R, text: &[u64]) -> bool {
        let fixed = record.words();
        let tag = Tag {
            kind: R::KIND,
            words: (fixed.len() + text.len()) as u32,
        };
        let fits = self
            .channel
            .ring()
            .push(&[&[bytemuck::cast(tag)], fixed, text]);
        if !fits {
            self.header().count_loss(Dropped::RingFull, 1);
        }
        fits
    }
}
