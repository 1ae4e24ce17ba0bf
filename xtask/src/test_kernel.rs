//! `cargo xtask test-kernel`. The guest and what it runs are in tests/old_kernel/.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::checkout::{Checkout, entries};
use crate::command::Run;
use crate::{packages, test};

const PACKAGES: &str = r"^linux-image-6\.1\.0-[0-9]+-amd64$";
/// The kernel, and the modules for the host's files and for overlayfs.
const FILES: [&str; 6] = [
    "./boot/vmlinuz-*",
    "*/drivers/virtio/*",
    "*/9p/*",
    "*/fs/netfs/*",
    "*/fs/fscache/*",
    "*/fs/overlayfs/*",
];

pub fn run(checkout: &Checkout) -> Result<()> {
    packages::require(&[packages::FOR_BUILDS, packages::FOR_OLD_KERNEL])?;
    let kernel = ("SYSTRACE_TEST_KERNEL", kernel(checkout)?);
    test::run_file(checkout, "tests/test_old_kernel.py", kernel)
}

/// Debian's package is unpacked into the cache, and not installed.
fn kernel(checkout: &Checkout) -> Result<PathBuf> {
    let folder = checkout.cache.join("linux-6.1");
    if folder.is_dir() {
        return Ok(folder);
    }
    let listed = Command::new("apt-cache")
        .args(["search", "--names-only", PACKAGES])
        .read()?;
    let package = newest(&listed).context(
        "apt knows no Linux 6.1: run `apt-get update`, with Debian 12 among its sources",
    )?;
    let scratch = tempfile::tempdir_in(&checkout.cache)?;
    Command::new("apt-get")
        .args(["download", "--quiet", package])
        .current_dir(&scratch)
        .run()?;
    let archive = entries(scratch.path())?.pop();
    let unpacked = scratch.path().join("unpacked");
    fs::create_dir(&unpacked)?;
    Command::new("sh")
        .args([
            "-c",
            r#"dpkg-deb --fsys-tarfile "$0" | tar -x --wildcards "$@""#,
        ])
        .arg(archive.context("apt downloaded nothing")?)
        .args(FILES)
        .current_dir(&unpacked)
        .run()?;
    fs::rename(unpacked, &folder).with_context(|| format!("cannot make {folder:?}"))?;
    Ok(folder)
}

/// The names differ only in a number.
fn newest(listed: &str) -> Option<&str> {
    let names = listed.lines().filter_map(|it| it.split(' ').next());
    names.max_by_key(|&name| (name.len(), name))
}
