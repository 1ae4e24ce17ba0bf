//! Builds the eBPF objects on stable Rust with nothing else installed: the eBPF crate is compiled to
//! bitcode for the host, whose `core` is at hand, and rustc's own LLVM lowers that to BPF.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use bpf_linker::{Linker, LinkerInput, LinkerOptions, OptLevel, OutputType};
use rustc_llvm as _;

const RUSTFLAGS: [&str; 5] = [
    // Optimising for the host would turn `memset` into a call to itself, and loops into vectors.
    "-Cno-prepopulate-passes",
    "-Cno-vectorize-loops",
    "-Cno-vectorize-slp",
    "-Crelocation-model=static",
    "-Zmerge-functions=disabled",
];

/// Each is loaded by itself, so that a kernel that refuses one still takes the others.
const OBJECTS: [&str; 3] = ["probes", "threads", "stacks"];

/// aya-log-ebpf defines its maps only when it believes that it targets BPF.
const AYA_LOG_AS_BPF: &str = r#"profile.release.package.aya-log-ebpf.rustflags = ['--cfg=target_arch="bpf"', "-Aexplicit_builtin_cfgs_in_flags"]"#;

pub fn build() {
    for input in [
        "tracer-ebpf/src",
        "tracer-ebpf/Cargo.toml",
        "tracer-ebpf/Cargo.lock",
        "tracer-common/src",
    ] {
        println!("cargo::rerun-if-changed=../{input}");
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    if env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|it| it != "x86_64") {
        // Captures are refused there, so nothing loads these.
        let write = |object| fs::write(out.join(format!("{object}.o")), "");
        return OBJECTS
            .into_iter()
            .try_for_each(write)
            .expect("OUT_DIR is writable");
    }
    let (bitcode, text) = (out.join("probes.bc"), out.join("probes.ll"));
    compile(&out.join("ebpf"), &bitcode, &text);
    let text = fs::read_to_string(text).expect("rustc wrote the IR");
    for object in OBJECTS {
        let own = exports(&text).filter(|name| object_of(name).is_none_or(|it| it == object));
        lower(&bitcode, own, &out.join(format!("{object}.o")));
    }
}

/// A program or map belongs to the object that its name starts with, or else to the first.
fn object_of(name: &str) -> Option<&'static str> {
    let name = name.to_lowercase();
    let named = OBJECTS.into_iter().find(|it| name.starts_with(it));
    (name != "license").then(|| named.unwrap_or(OBJECTS[0]))
}

fn compile(target_dir: &Path, bitcode: &Path, text: &Path) {
    let status = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"))
        .current_dir("../tracer-ebpf")
        .args(["rustc", "--release", "--locked", "--target"])
        .arg(env::var_os("HOST").expect("cargo sets HOST"))
        .arg("--target-dir")
        .arg(target_dir)
        .args(["-Zprofile-rustflags", "--config", AYA_LOG_AS_BPF, "--"])
        .arg(format!("--emit=llvm-bc={}", bitcode.display()))
        .arg(format!("--emit=llvm-ir={}", text.display()))
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", RUSTFLAGS.join("\x1f"))
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo runs");
    assert!(status.success(), "tracer-ebpf did not compile");
}

/// Programs, maps and the licence are the symbols that name their section.
fn exports(ir: &str) -> impl Iterator<Item = &str> {
    ir.lines()
        .filter(|line| line.starts_with('@') || line.starts_with("define"))
        .filter(|line| line.contains(" section \""))
        .filter_map(|line| line.split_once('@')?.1.split([' ', '(']).next())
        .chain(["AYA_LOG_LEVEL"])
}

fn lower<'a>(bitcode: &Path, exports: impl Iterator<Item = &'a str>, object: &Path) {
    let linker = Linker::new(LinkerOptions {
        target: Some(c"bpfel".into()),
        cpu: "v3".parse().expect("v3 is a BPF CPU"),
        cpu_features: Default::default(),
        optimize: OptLevel::Aggressive,
        unroll_loops: false,
        ignore_inline_never: false,
        llvm_args: Vec::new(),
        disable_expand_memcpy_in_order: false,
        disable_memory_builtins: false,
        btf: false,
        allow_bpf_trap: false,
    });
    let inputs = [LinkerInput::new_from_file(bitcode)];
    linker
        .link_to_file(inputs, object, OutputType::Object, exports)
        .expect("tracer-ebpf lowers to BPF");
    assert!(!linker.has_errors(), "LLVM reported errors in tracer-ebpf");
}
