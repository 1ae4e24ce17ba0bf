//! `cargo xtask fuzz` builds this for libFuzzer. Built plainly, it lists the targets.
#![cfg_attr(fuzzing, no_main)]

#[path = "../tests/hostile/targets/mod.rs"]
mod targets;

use self::targets::TARGETS;

#[cfg(not(fuzzing))]
fn main() {
    TARGETS.iter().for_each(|(name, _)| println!("{name}"));
}

/// A panic cannot leave this function, so it aborts, and libFuzzer keeps the input.
///
/// # Safety
/// `bytes` must point to `length` of them.
#[cfg(fuzzing)]
#[unsafe(export_name = "LLVMFuzzerTestOneInput")]
unsafe extern "C" fn test_one(bytes: *const u8, length: usize) -> i32 {
    static TARGET: std::sync::LazyLock<targets::Target> = std::sync::LazyLock::new(|| {
        let name = std::env::var("SYSTRACE_FUZZ").unwrap_or_default();
        let target = TARGETS.iter().find(|it| it.0 == name);
        target.expect("SYSTRACE_FUZZ names a target").1
    });
    // SAFETY: as the caller promises.
    TARGET(unsafe { std::slice::from_raw_parts(bytes, length) });
    0
}
