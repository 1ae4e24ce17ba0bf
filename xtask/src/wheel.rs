//! The manylinux wheel: the binary, and the package in python/.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use crate::cargo::{self, Profile};
use crate::checkout::Checkout;
use crate::command::Run;
use crate::dist;
use crate::python::Environment;

const NAME: &str = concat!(
    "systrace-",
    env!("CARGO_PKG_VERSION"),
    "-py3-none-manylinux_2_28_x86_64.whl"
);

/// maturin refuses a binary that needs more than the tag promises. The tests' wheel is neither
/// stripped nor compressed, and lies apart as their archive does.
pub fn make(checkout: &Checkout, profile: Profile) -> Result<PathBuf> {
    let maturin = Environment::with_maturin(checkout)?.bin().join("maturin");
    // pyproject.toml's `license-files` can only name what is in the checkout.
    let notices = tempfile::TempPath::try_from_path(checkout.root.join("LICENSE-THIRD-PARTY"))?;
    fs::write(&notices, dist::notices(checkout)?)?;
    let (place, options, limit_mb): (_, &[&str], _) = match profile {
        Profile::Release => (checkout.target.clone(), &[], dist::LIMIT_MB),
        _ => (
            checkout.target.join("debug"),
            &["--strip=false", "--compression-method=stored"],
            f64::INFINITY,
        ),
    };
    cargo::driver(checkout, maturin)
        .args(["build", "--profile", profile.name()])
        .args(["--compatibility=manylinux_2_28", "--auditwheel=check"])
        .args(options)
        .arg("--out")
        .arg(&place)
        .run()?;
    let wheel = place.join(NAME);
    dist::check_size(&wheel, limit_mb)?;
    Ok(wheel)
}
