//! `cargo xtask dist` names an old glibc. A binary that is linked to it loads on any later one.

fn main() {
    println!("cargo::rerun-if-env-changed=SYSTRACE_SYSROOT");
    if let Ok(root) = std::env::var("SYSTRACE_SYSROOT") {
        println!("cargo::rustc-link-arg-bins=--sysroot={root}");
        // Folding identical functions takes megabytes off the download.
        println!("cargo::rustc-link-arg-bins=-Wl,--icf=all");
        // This machine's libgcc_s needs its own glibc, but the binary will meet another.
        println!("cargo::rustc-link-arg-bins=-Wl,--allow-shlib-undefined");
        // The compiler's own folders come before a sysroot's, and hold this machine's glibc.
        for option in ["-B", "-L"] {
            println!("cargo::rustc-link-arg-bins={option}{root}/usr/lib64");
        }
    }
}
