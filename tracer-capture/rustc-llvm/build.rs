use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

/// Must match the `llvm-NN` feature of `bpf-linker`.
const LIBRARY_PREFIX: &str = "libLLVM.so.22.";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let sysroot = Command::new(env::var_os("RUSTC").expect("cargo sets RUSTC"))
        .args(["--print", "sysroot"])
        .output()
        .expect("rustc runs");
    let folder = PathBuf::from(String::from_utf8_lossy(&sysroot.stdout).trim()).join("lib");
    let library = fs::read_dir(&folder)
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        .find(|name| name.starts_with(LIBRARY_PREFIX));
    let Some(library) = library else {
        println!(
            "cargo::error=the eBPF programs need the LLVM 22 of rustup's Rust 1.95.0, which {} \
             lacks: run `rustup toolchain install 1.95.0` and build with `cargo +1.95.0`",
            folder.display()
        );
        return;
    };

    // Cargo puts a search folder on a build script's library path only if it is under `target`.
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let _ = fs::remove_file(out.join(&library));
    std::os::unix::fs::symlink(folder.join(&library), out.join(&library))
        .expect("OUT_DIR is writable");
    println!("cargo::rustc-link-search=native={}", out.display());
    println!("cargo::rustc-link-lib=dylib:+verbatim={library}");
}
