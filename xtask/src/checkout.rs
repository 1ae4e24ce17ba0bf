//! Where the sources, the build outputs and the cache are.

use std::ffi::OsStr;
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

/// Every path is absolute, and found at run time: checkouts may share one xtask binary.
pub struct Checkout {
    pub root: PathBuf,
    /// Cargo's target folder.
    pub target: PathBuf,
    pub cache: PathBuf,
    /// The binary that `$SYSTRACE` names.
    pub prebuilt: Option<PathBuf>,
}

impl Checkout {
    pub fn find() -> Result<Self> {
        let root = env::current_dir()?
            .ancestors()
            .find(|folder| folder.join("xtask/Cargo.toml").is_file())
            .context("this is not a systrace checkout; run `cargo xtask` inside one")?
            .to_owned();
        let target = env::current_exe()?
            .ancestors()
            .nth(2)
            .context("xtask is outside a target folder; run it as `cargo xtask`")?
            .to_owned();
        let cache = match path_variable("SYSTRACE_CACHE")? {
            Some(cache) => cache,
            None => env::home_dir()
                .context("there is no home folder to keep a cache in; set SYSTRACE_CACHE")?
                .join(".cache/systrace"),
        };
        fs::create_dir_all(&cache).with_context(|| {
            format!("cannot create {cache:?}; set SYSTRACE_CACHE to a writable folder")
        })?;
        let prebuilt = path_variable("SYSTRACE")?;
        if let Some(binary) = &prebuilt {
            ensure!(
                binary.is_file(),
                "SYSTRACE names {binary:?}, which is not a file; unset it to build systrace"
            );
        }
        Ok(Self {
            root,
            target,
            cache,
            prebuilt,
        })
    }

    /// A command that runs in the root, and leaves nothing in the checkout.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(&self.root)
            .env("CARGO_TARGET_DIR", &self.target)
            .env("SYSTRACE_CACHE", &self.cache)
            .env("PYTHONDONTWRITEBYTECODE", "1");
        command
    }

    /// A path in the cache's `folder` that nothing has yet: `STEM-1SUFFIX`, `STEM-2SUFFIX`, ...
    pub fn fresh_path(&self, folder: &str, stem: &str, suffix: &str) -> Result<PathBuf> {
        let folder = self.cache.join(folder);
        fs::create_dir_all(&folder).with_context(|| format!("cannot create {folder:?}"))?;
        (1..u32::MAX)
            .map(|number| folder.join(format!("{stem}-{number}{suffix}")))
            .find(|path| !path.exists())
            .with_context(|| format!("{folder:?} has no free name; empty it"))
    }
}

fn path_variable(name: &str) -> Result<Option<PathBuf>> {
    let value = env::var_os(name).filter(|value| !value.is_empty());
    Ok(value.map(path::absolute).transpose()?)
}

/// The entries of a folder, as paths.
pub fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    fs::read_dir(folder)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
        .with_context(|| format!("cannot list {folder:?}"))
}
