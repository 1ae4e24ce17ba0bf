//! Private Python environments, one for each PyTorch release, and for the tools that tests
//! compare with.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::checkout::Checkout;
use crate::command::Run;
use crate::installer;

pub const DEFAULT_TORCH: &str = "2.11.0";
pub const OTHER_TORCHES: [&str; 2] = ["2.4.1", "2.16.0"];

pub struct Environment {
    folder: PathBuf,
}

impl Environment {
    /// The environment that runs jobs on one PyTorch release.
    pub fn with_torch(checkout: &Checkout, version: &str) -> Result<Self> {
        let folder = checkout.cache.join(format!("torch-{version}"));
        let environment = Self { folder };
        environment.provide(checkout, "job", &format!("torch=={version}"))?;
        Ok(environment)
    }

    /// The default release's environment, with the test and lint tools too.
    pub fn with_tools(checkout: &Checkout) -> Result<Self> {
        let environment = Self::with_torch(checkout, DEFAULT_TORCH)?;
        environment.provide(checkout, "tools", "")?;
        environment.provide(checkout, "launchers", "")?;
        environment.provide(checkout, "bench", "")?;
        Ok(environment)
    }

    /// The default release's environment, with what the benchmark's models need too.
    pub fn with_models(checkout: &Checkout) -> Result<Self> {
        let environment = Self::with_torch(checkout, DEFAULT_TORCH)?;
        environment.provide(checkout, "bench", "")?;
        Ok(environment)
    }

    /// HolisticTraceAnalysis, apart from the rest because it needs an older pandas.
    pub fn with_hta(checkout: &Checkout) -> Result<Self> {
        Self::with_only(checkout, "hta")
    }

    pub fn with_maturin(checkout: &Checkout) -> Result<Self> {
        Self::with_only(checkout, "maturin")
    }

    pub fn with_spark(checkout: &Checkout) -> Result<Self> {
        Self::with_only(checkout, "spark")
    }

    pub fn with_vllm(checkout: &Checkout) -> Result<Self> {
        Self::with_only(checkout, "vllm")
    }

    pub fn with_xla(checkout: &Checkout) -> Result<Self> {
        Self::with_only(checkout, "xla")
    }

    pub fn with_old_xla(checkout: &Checkout) -> Result<Self> {
        Self::with_only(checkout, "xla-old")
    }

    fn with_only(checkout: &Checkout, set: &str) -> Result<Self> {
        let folder = checkout.cache.join(set);
        let environment = Self { folder };
        environment.provide(checkout, set, "")?;
        Ok(environment)
    }

    pub fn bin(&self) -> PathBuf {
        self.folder.join("bin")
    }

    pub fn python(&self) -> PathBuf {
        self.bin().join("python")
    }

    /// Installs `extra` and the packages of xtask/requirements/`set`.txt.
    fn provide(&self, checkout: &Checkout, set: &str, extra: &str) -> Result<()> {
        let file = checkout.root.join(format!("xtask/requirements/{set}.txt"));
        let listed = fs::read_to_string(&file).with_context(|| format!("cannot read {file:?}"))?;
        let packages: Vec<&str> = (extra.lines().chain(listed.lines()))
            .filter(|line| !line.is_empty() && !line.starts_with('#'))
            .collect();

        let lock = checkout.cache.join("install.lock");
        let lock = File::create(&lock).with_context(|| format!("cannot create {lock:?}"))?;
        lock.lock()?;
        self.create()?;
        let stamp = self.folder.join(format!("{set}.stamp"));
        install_once(&stamp, &packages.join("\n"), |repair| {
            eprintln!(
                "xtask: installing {} in {:?}",
                packages.join(" "),
                self.folder
            );
            installer::install(&checkout.cache, &self.python(), &packages, repair)
        })
    }

    fn create(&self) -> Result<()> {
        if self.python().exists() {
            return Ok(());
        }
        ensure!(
            !self.python().is_symlink(),
            "the Python that made {:?} is gone; delete that folder, and it will be made again",
            self.folder
        );
        // Without pip, because Debian packs `ensurepip` apart from Python.
        Command::new("python3")
            .args(["-m", "venv", "--without-pip"])
            .arg(&self.folder)
            .run()
            .context("cannot make a Python environment; install Python 3.11 or 3.12, with pip")
    }
}

/// Calls `install` unless `stamp` says that it has succeeded for `wanted`. The stamp is empty
/// while `install` runs, so the next call knows to repair packages that may be half written.
fn install_once(
    stamp: &Path,
    wanted: &str,
    install: impl FnOnce(bool) -> Result<()>,
) -> Result<()> {
    let found = fs::read_to_string(stamp).ok();
    if found.as_deref() == Some(wanted) {
        return Ok(());
    }
    let write = |text| fs::write(stamp, text).with_context(|| format!("cannot write {stamp:?}"));
    write("")?;
    install(found.as_deref() == Some(""))?;
    write(wanted)
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;

    #[test]
    fn installs_once_and_repairs_after_an_interruption() {
        let folder = tempfile::tempdir().unwrap();
        let stamp = folder.path().join("stamp");
        let repaired = |wanted| {
            let mut called = None;
            install_once(&stamp, wanted, |repair| {
                called = Some(repair);
                Ok(())
            })
            .unwrap();
            called
        };
        assert_eq!(repaired("a==1"), Some(false));
        assert_eq!(repaired("a==1"), None);
        assert_eq!(repaired("a==2"), Some(false));
        assert!(install_once(&stamp, "a==3", |_| bail!("interrupted")).is_err());
        assert_eq!(repaired("a==2"), Some(true));
    }
}
