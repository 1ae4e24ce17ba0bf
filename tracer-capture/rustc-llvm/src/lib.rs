//! Depending on this crate links the LLVM library that ships with rustc, for `bpf-linker` to use.
