//! The interpreters that `cargo xtask test` installs.

use std::env;
use std::path::{Path, PathBuf};

/// The one with the pinned PyTorch.
pub fn pinned() -> PathBuf {
    let home_cache = || env::home_dir().unwrap().join(".cache/systrace");
    let cache = env::var_os("SYSTRACE_CACHE").map_or_else(home_cache, PathBuf::from);
    cache.join("torch-2.11.0/bin/python")
}

/// One for each PyTorch release under test.
#[allow(dead_code, reason = "not every test that includes this file needs it")]
pub fn all() -> Vec<PathBuf> {
    match env::var_os("SYSTRACE_TEST_PYTHONS") {
        Some(list) => env::split_paths(&list).collect(),
        None => vec![pinned()],
    }
}

/// conda-forge's build is for the CPU, and so has neither NCCL nor NVTX.
#[allow(dead_code, reason = "not every test that includes this file needs it")]
pub fn has_cuda(python: &Path) -> bool {
    !python.to_string_lossy().contains("conda-forge")
}
