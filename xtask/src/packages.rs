//! What tasks need of the system, by the names that Debian and Ubuntu give the packages.

use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::command::Run;

/// A name, and a shell command that succeeds if it is installed.
type Package = (&'static str, &'static str);

pub const FOR_BUILDS: &[Package] = &[
    ("g++", "g++ --version"),
    ("python3-pip", "python3 -m pip --version"),
];

pub const FOR_TESTS: &[Package] = &[
    ("binutils", "strip --version"),
    ("gdb", "gdb --version"),
    ("sudo", "sudo --version"),
    ("man-db", "man --version"),
    ("nodejs", "node --version"),
    (
        "chromium",
        "chromium --version || chromium-browser --version",
    ),
    (
        "python3-dev",
        r#"python3 -c 'import sysconfig; open(sysconfig.get_path("include") + "/Python.h")'"#,
    ),
];

pub const FOR_OLD_KERNEL: &[Package] = &[
    ("qemu-system-x86", "qemu-system-x86_64 --version"),
    ("busybox-static", "dpkg-query --listfiles busybox-static"),
    ("cpio", "cpio --version"),
];

/// Fails, before any long work, with the one line that installs all that is missing.
pub fn require(lists: &[&[Package]]) -> Result<()> {
    let missing = missing(lists).join(" ");
    ensure!(
        missing.is_empty(),
        "this machine lacks some packages. On Debian, run this and try again:\n  \
         sudo apt-get update && sudo apt-get install {missing}"
    );
    Ok(())
}

/// For CI, which is root on a machine of its own.
pub fn install(lists: &[&[Package]]) -> Result<()> {
    let missing = missing(lists);
    if missing.is_empty() {
        return Ok(());
    }
    Command::new("apt-get").args(["update", "-q"]).run()?;
    Command::new("apt-get")
        .args(["install", "-qy", "--no-install-recommends"])
        .args(missing)
        .env("DEBIAN_FRONTEND", "noninteractive")
        .run()
}

fn missing(lists: &[&[Package]]) -> Vec<&'static str> {
    let is_missing = |(_, probe): &&Package| {
        let mut shell = Command::new("sh");
        shell.stdout(Stdio::null()).stderr(Stdio::null());
        shell.args(["-c", probe]).run().is_err()
    };
    let all = lists.iter().copied().flatten();
    all.filter(is_missing).map(|it| it.0).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_line_installs_all_that_is_missing_and_nothing_else() {
        let lists: [&[Package]; 2] = [&[("a", "false"), ("b", "true")], &[("c", "exit 127")]];
        let error = require(&lists).unwrap_err().to_string();
        assert!(error.ends_with("apt-get install a c"), "{error}");
        assert!(require(&[&[("b", "true")]]).is_ok());
    }
}
