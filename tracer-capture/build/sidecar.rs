//! Builds the sidecar library that the binary embeds.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const SOURCES: [&str; 4] = [
    "tracer-common/Cargo.toml",
    "tracer-common/src",
    "tracer-sidecar/Cargo.toml",
    "tracer-sidecar/src",
];

/// What the library needs of glibc, which was three files before 2.34.
const GLIBC: [(&str, &str); 3] = [
    ("c", "libc.so.6"),
    ("dl", "libdl.so.2"),
    ("pthread", "libpthread.so.0"),
];

pub fn build() {
    // Relative, since clones in different folders may share one build of this script.
    let workspace = Path::new("..");
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap()).join("sidecar");
    let target = env::var("TARGET").unwrap();

    // A job keeps the library for good. The soname lets a later capture find the same build again.
    let mut hasher = DefaultHasher::new();
    for source in SOURCES.map(|source| workspace.join(source)) {
        println!("cargo::rerun-if-changed={}", source.display());
        hash_tree(&source, &mut hasher);
    }
    let soname = format!("libsystrace-sidecar-{:016x}.so", hasher.finish());

    let mut cargo = Command::new(env::var_os("CARGO").unwrap());
    cargo
        .current_dir(workspace)
        .args([
            "rustc",
            "--package=tracer-sidecar",
            "--lib",
            "--crate-type=cdylib",
        ])
        .args(["--profile=sidecar", "--target", &target, "--target-dir"])
        .arg(&out)
        .args(["--", "-L"])
        .arg(empty_glibc(&out))
        .arg(format!(
            "-Clink-arg=-Wl,-soname,{soname},-z,nodelete,--no-as-needed"
        ))
        .args(GLIBC.map(|(name, _)| format!("-Clink-arg=-l{name}")))
        // Clippy, and flags meant for the tracer, stay out of the job.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("CARGO_ENCODED_RUSTFLAGS")
        .env_remove("RUSTFLAGS")
        // A shared build folder would be locked by the cargo that runs us.
        .env("CARGO_BUILD_BUILD_DIR", &out);
    run(&mut cargo);

    let library = out.join(target).join("sidecar/libtracer_sidecar.so");
    println!("cargo::rustc-env=SIDECAR_LIBRARY={}", library.display());
    println!("cargo::rustc-env=SIDECAR_SONAME={soname}");
}

/// A folder of empty stand-ins to link against. The library then asks for no symbol versions, and
/// loads in a container whose glibc is older than this machine's.
fn empty_glibc(out: &Path) -> PathBuf {
    let folder = out.join("glibc");
    fs::create_dir_all(&folder).unwrap();
    for (name, soname) in GLIBC {
        let linker = env::var_os("RUSTC_LINKER").unwrap_or_else(|| "cc".into());
        run(Command::new(linker)
            .args(["-shared", "-nostdlib", "-xc", "/dev/null", "-o"])
            .arg(folder.join(format!("lib{name}.so")))
            .arg(format!("-Wl,-soname,{soname}")));
    }
    folder
}

fn hash_tree(path: &Path, hasher: &mut DefaultHasher) {
    let Ok(entries) = fs::read_dir(path) else {
        return fs::read(path).unwrap().hash(hasher);
    };
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths.iter().for_each(|path| hash_tree(path, hasher));
}

fn run(command: &mut Command) {
    match command.status() {
        Ok(status) if status.success() => {}
        failure => panic!("cannot build the sidecar: {command:?}: {failure:?}"),
    }
}
