//! `cargo xtask dist`: the release archive, and beside it the wheel.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::cargo::Profile;
use crate::checkout::{Checkout, entries};
use crate::command::Run;
use crate::{cargo, conda, wheel};

const NAME: &str = concat!("systrace-", env!("CARGO_PKG_VERSION"), "-x86_64-linux");
pub const LIMIT_MB: f64 = 50.0;
const OLDEST_GLIBC: u32 = 28;
/// What the binary prints, and where that goes below a prefix such as /usr/local.
const PRINTED: [(&[&str], &str); 4] = [
    (&["man"], "share/man/man1/systrace.1"),
    (
        &["completions", "bash"],
        "share/bash-completion/completions/systrace",
    ),
    (
        &["completions", "zsh"],
        "share/zsh/site-functions/_systrace",
    ),
    (
        &["completions", "fish"],
        "share/fish/vendor_completions.d/systrace.fish",
    ),
];

pub fn run(checkout: &Checkout) -> Result<()> {
    let old_glibc = conda::old_glibc(checkout)?;
    old_glibc.context("a release links to conda-forge's glibc 2.28: install micromamba")?;
    println!("{}", make(checkout, Profile::Release)?.display());
    match checkout.prebuilt {
        Some(_) => eprintln!("xtask: leaving out the wheel, which maturin builds from source"),
        None => println!("{}", wheel::make(checkout, Profile::Release)?.display()),
    }
    Ok(())
}

pub fn make(checkout: &Checkout, profile: Profile) -> Result<PathBuf> {
    let staging = tempfile::tempdir()?;
    let top = staging.path().join(NAME);
    let put = |path: &str, bytes: &[u8]| {
        let path = top.join(path);
        fs::create_dir_all(path.parent().unwrap_or(&top))?;
        fs::write(&path, bytes).with_context(|| format!("cannot write {path:?}"))
    };
    fs::create_dir_all(top.join("bin"))?;
    let binary = top.join("bin/systrace");
    strip(&cargo::systrace(checkout, profile)?, &binary)?;
    check_glibc(&binary)?;
    for (arguments, path) in PRINTED {
        put(
            path,
            Command::new(&binary).args(arguments).read()?.as_bytes(),
        )?;
    }
    let mut papers = entries(&checkout.root.join("docs"))?;
    papers.extend(
        [
            "README.md",
            "CHANGELOG.md",
            "LICENSE-MIT",
            "LICENSE-APACHE",
            "tracer-ebpf/LICENSE-GPL",
            "examples/slow_job.ipynb",
        ]
        .map(|it| checkout.root.join(it)),
    );
    for paper in papers {
        let name = paper.strip_prefix(&checkout.root)?.display();
        put(&format!("share/doc/systrace/{name}"), &fs::read(&paper)?)?;
    }
    put(
        "share/doc/systrace/THIRD-PARTY",
        notices(checkout)?.as_bytes(),
    )?;
    pack(checkout, &top, profile, LIMIT_MB)
}

pub fn strip(from: &Path, to: &Path) -> Result<()> {
    Command::new("strip").arg(from).arg("-o").arg(to).run()
}

/// Makes `NAME.tar.gz` in the target folder, of the folder `NAME`.
///
/// The tests' archive is packed in haste, has no limit, and lies apart so that no one ships it.
pub fn pack(
    checkout: &Checkout,
    folder: &Path,
    profile: Profile,
    limit_mb: f64,
) -> Result<PathBuf> {
    let name = folder.file_name().context("the folder has no name")?;
    let (place, gzip, limit_mb) = match profile {
        Profile::Release => (checkout.target.clone(), "gzip", limit_mb),
        _ => (checkout.target.join("debug"), "gzip -1", f64::INFINITY),
    };
    let archive = place.join(format!("{}.tar.gz", name.display()));
    Command::new("tar")
        .args(["--owner=0", "--group=0", "--mode=u+rw,go=rX", "--sort=name"])
        .args(["--use-compress-program", gzip, "-cf"])
        .args([archive.as_os_str(), name])
        .current_dir(folder.join(".."))
        .run()?;
    check_size(&archive, limit_mb)?;
    Ok(archive)
}

pub fn check_size(file: &Path, limit_mb: f64) -> Result<()> {
    let size = fs::metadata(file).with_context(|| format!("{file:?} was not made"))?;
    let megabytes = size.len() as f64 / 1e6;
    ensure!(
        megabytes < limit_mb,
        "{file:?} takes {megabytes:.1} MB, and must stay under {limit_mb} MB; shrink the binary"
    );
    let name = file.file_name().unwrap_or_default().display();
    eprintln!("xtask: {name} takes {megabytes:.1} MB");
    Ok(())
}

fn check_glibc(binary: &Path) -> Result<()> {
    let versions = Command::new("readelf").arg("-V").arg(binary).read()?;
    let minors = versions.split("GLIBC_2.").skip(1).filter_map(|rest| {
        let minor = rest.split(|it: char| !it.is_ascii_digit()).next()?;
        minor.parse::<u32>().ok()
    });
    let newest = minors.max().context("the binary names no glibc")?;
    ensure!(
        newest <= OLDEST_GLIBC,
        "the binary needs glibc 2.{newest}; unset SYSTRACE, so that it is built for 2.{OLDEST_GLIBC}"
    );
    Ok(())
}

/// The licences of the crates in the binary. Crates that share a text are listed above it together.
pub fn notices(checkout: &Checkout) -> Result<String> {
    let linked = cargo::command(checkout)
        .args(["tree", "--package=tracer-user", "--package=tracer-sidecar"])
        .args([
            "--edges=normal,no-proc-macro",
            "--prefix=none",
            "--format={p}",
        ])
        .read()?;
    let metadata = cargo::command(checkout)
        .args([
            "metadata",
            "--format-version=1",
            "--filter-platform=x86_64-unknown-linux-gnu",
        ])
        .read()?;
    let metadata: serde_json::Value = serde_json::from_str(&metadata)?;
    let mut users = BTreeMap::<String, Vec<String>>::new();
    for package in metadata["packages"].as_array().into_iter().flatten() {
        let field = |name: &str| package[name].as_str().unwrap_or_default();
        let name = format!("{} v{}", field("name"), field("version"));
        if package["source"].is_null() || !linked.lines().any(|it| it == name) {
            continue;
        }
        let files = entries(&Path::new(field("manifest_path")).with_file_name(""))?;
        let is_notice = |path: &&PathBuf| {
            let name = path.file_name().unwrap_or_default().to_ascii_uppercase();
            ["LICEN", "NOTICE", "COPYING"]
                .iter()
                .any(|it| name.to_string_lossy().starts_with(it))
        };
        let texts = files.iter().filter(is_notice).flat_map(fs::read_to_string);
        for text in texts.chain([format!("Licensed under {}.\n", field("license"))]) {
            users.entry(text).or_default().push(name.clone());
        }
    }
    let section =
        |(text, names): (String, Vec<String>)| format!("==== {}\n\n{text}\n", names.join(", "));
    Ok(users.into_iter().map(section).collect())
}
