//! Running the privileged part of a task as root, and only that part.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use anyhow::{Context, Result};

use crate::checkout::Checkout;
use crate::command::Run;

/// sudo resets the two search paths whatever it is told. Root gets its own home, so that it
/// leaves no files of its own among the user's caches. Tests need root's own rights, which
/// systrace gives up when it sees `SUDO_UID`.
const AS_ROOT: &str =
    r#"exec sudo -E -H env -u SUDO_UID PATH="$PATH" LD_LIBRARY_PATH="$LD_LIBRARY_PATH" "$@""#;

pub enum Root {
    Already,
    ThroughSudo,
}

impl Root {
    /// Says what will run as root before sudo asks for a password.
    pub fn obtain(what: &str) -> Result<Self> {
        // A process's folder belongs to its effective user.
        if fs::metadata("/proc/self")?.uid() == 0 {
            return Ok(Self::Already);
        }
        eprintln!("xtask: loading BPF programs needs root, so {what} will run through sudo");
        Command::new("sudo")
            .args(["-E", "true"])
            .run()
            .context("cannot become root; run this task as root, or as a user who may `sudo -E`")?;
        Ok(Self::ThroughSudo)
    }

    pub fn command(&self, checkout: &Checkout, program: impl AsRef<OsStr>) -> Command {
        match self {
            Self::Already => checkout.command(program),
            Self::ThroughSudo => {
                let mut command = checkout.command("sh");
                command.args(["-c", AS_ROOT, "sh"]).arg(program);
                command
            }
        }
    }

    /// Arguments that make cargo build as the user and run what it built as root.
    pub fn cargo_runner(&self) -> Vec<String> {
        match self {
            Self::Already => Vec::new(),
            Self::ThroughSudo => vec![
                "--config".into(),
                format!("target.'cfg(unix)'.runner=['sh', '-c', '{AS_ROOT}', 'sh']"),
            ],
        }
    }
}
