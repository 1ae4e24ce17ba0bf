//! A shared library that is to be loaded into another process from memory.

use std::ffi::CStr;
use std::hash::{DefaultHasher, Hash, Hasher};

pub struct Payload {
    pub image: &'static [u8],
    pub soname: &'static str,
    /// A function that takes over the thread and the channel's descriptor.
    pub entry: &'static CStr,
}

impl Payload {
    /// glibc knows a library by its path, and descriptors are reused. So that nobody who opens
    /// `/proc/self/fd/N` later gets ours, nor we theirs, the path is spelt in a way of its own.
    pub fn path(&self, fd: &str) -> String {
        let mut hasher = DefaultHasher::new();
        self.soname.hash(&mut hasher);
        let hash = hasher.finish();
        let spelling: String = (0..16)
            .map(|bit| if hash >> bit & 1 == 1 { "./" } else { "/" })
            .collect();
        format!("/proc/self/fd/{spelling}{fd}")
    }
}
