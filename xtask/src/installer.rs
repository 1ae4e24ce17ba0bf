//! Installing Python packages: with uv, which is much faster, where it can follow the user's pip
//! settings, and otherwise with pip.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::command::Run;

const UV: &str = "uv==0.13.15";

/// The pip settings that uv has too, and the variables that it reads them from.
const TRANSLATED: [(&str, &str); 4] = [
    ("index-url", "UV_DEFAULT_INDEX"),
    ("extra-index-url", "UV_INDEX"),
    ("find-links", "UV_FIND_LINKS"),
    ("cert", "SSL_CERT_FILE"),
];

/// The pip settings that have no bearing on what is fetched, or from where.
const IRRELEVANT: [&str; 9] = [
    "break-system-packages",
    "cache-dir",
    "default-timeout",
    "disable-pip-version-check",
    "no-cache-dir",
    "progress-bar",
    "retries",
    "root-user-action",
    "timeout",
];

/// With `repair`, packages that look installed are written again.
pub fn install(cache: &Path, python: &Path, packages: &[&str], repair: bool) -> Result<()> {
    let arguments = [packages, if repair { &["--force-reinstall"] } else { &[] }].concat();
    let settings = pip().args(["config", "list"]).read();
    let settings = settings.context("python3 has no pip; install it (Debian: python3-pip)")?;
    if let Some(variables) = uv_variables(&settings) {
        let outcome = fetch_uv(cache).and_then(|uv| {
            Command::new(uv)
                .envs(
                    variables
                        .iter()
                        .filter(|it| env::var_os(it.0).is_none())
                        .cloned(),
                )
                .args(["pip", "install", "--compile-bytecode", "--python"])
                .arg(python)
                .args(&arguments)
                .run()
        });
        match outcome {
            Ok(()) => return Ok(()),
            Err(error) => eprintln!("xtask: {error:#}; trying pip"),
        }
    }
    pip()
        .arg("--python")
        .arg(python)
        .arg("install")
        .args(&arguments)
        .run()
        .context("cannot install the Python packages; see pip's message above")
}

fn pip() -> Command {
    let mut pip = Command::new("python3");
    pip.args(["-m", "pip"]);
    pip
}

fn fetch_uv(cache: &Path) -> Result<PathBuf> {
    let folder = cache.join("uv");
    if !folder.exists() {
        let partial = cache.join("uv.partial");
        pip()
            .args(["install", "--quiet", "--upgrade", UV, "--target"])
            .arg(&partial)
            .run()?;
        fs::rename(&partial, &folder)?;
    }
    Ok(folder.join("bin/uv"))
}

/// The output of `pip config list` as variables for uv, weakest first, or `None` if uv would
/// ignore one of the settings.
fn uv_variables(settings: &str) -> Option<Vec<(&'static str, String)>> {
    let mut variables = Vec::new();
    for section in ["global.", "install.", ":env:."] {
        for line in settings.lines().filter_map(|it| it.strip_prefix(section)) {
            let (key, value) = line.split_once('=')?;
            if IRRELEVANT.contains(&key) {
                continue;
            }
            let (_, variable) = TRANSLATED.iter().find(|(name, _)| *name == key)?;
            let value = value.strip_prefix('\'')?.strip_suffix('\'')?;
            // The two tools separate the items of a list differently.
            if value.contains([' ', ',', '\\']) {
                return None;
            }
            variables.push((*variable, value.to_owned()));
        }
    }
    Some(variables)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pips_environment_overrides_its_files() {
        let settings = ":env:.cert='/b.pem'\n:env:.timeout='9'\nglobal.cert='/a.pem'\n";
        let expected = ["/a.pem", "/b.pem"].map(|path| ("SSL_CERT_FILE", path.to_owned()));
        assert_eq!(uv_variables(settings).unwrap(), expected);
    }

    #[test]
    fn a_setting_that_uv_would_ignore_rules_it_out() {
        assert_eq!(uv_variables("install.no-index='true'\n"), None);
        assert_eq!(uv_variables("global.find-links='/a\\n/b'\n"), None);
    }
}
