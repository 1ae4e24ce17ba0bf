//! Running other programs.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Error, Result, ensure};

pub trait Run {
    /// Fails unless the program succeeds.
    fn run(&mut self) -> Result<()>;
    /// Like [`Run::run`], and returns the program's standard output.
    fn read(&mut self) -> Result<String>;
    /// Replaces this process, so that signals and the exit status are the program's own.
    fn hand_over(&mut self) -> Error;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| cannot_start(self))?;
        ensure!(status.success(), "{} failed ({status})", name(self));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stderr(Stdio::inherit()).output();
        let output = output.with_context(|| cannot_start(self))?;
        let status = output.status;
        ensure!(status.success(), "{} failed ({status})", name(self));
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn hand_over(&mut self) -> Error {
        Error::new(self.exec()).context(cannot_start(self))
    }
}

fn name(command: &Command) -> String {
    let program = Path::new(command.get_program());
    format!("`{}`", program.file_name().unwrap_or_default().display())
}

fn cannot_start(command: &Command) -> String {
    format!("cannot start {}; is it installed?", name(command))
}
