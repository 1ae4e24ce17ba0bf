//! Lets checkouts share a target folder, and rebuild only what differs.
//!
//! Cargo judges freshness by relative path and modification time. It would take another
//! checkout's newer outputs for ours, and rebuild everything for a new clone of the same sources.
//! So each task leaves a record of the sources, and the next gives an unchanged file its old time.

use std::collections::BTreeMap;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};

use crate::checkout::{Checkout, entries};

const OWNER: &str = "last-checkout";
const RECORD: &str = "last-sources.json";
/// Cargo does not notice when this variable, which is the crate's folder, has changed.
const OWN_FOLDER: &str = "CARGO_MANIFEST_DIR";

/// By relative path: a hash of the content, and the modification time.
type Sources = BTreeMap<PathBuf, (u64, SystemTime)>;

/// Returns whether another checkout used the target folder last, and so built this very program.
pub fn claim(checkout: &Checkout) -> Result<bool> {
    let Checkout { root, target, .. } = checkout;
    if target.starts_with(root) {
        return Ok(false);
    }
    let is_foreign = !is_owner(checkout);
    let recorded = valid_record(target).unwrap_or_default();
    for (path, (hash, time)) in sources(root)? {
        let is_running = path.starts_with("xtask");
        let wanted = match recorded.get(&path) {
            _ if is_running && !is_foreign => time,
            Some(&(same, earlier)) if same == hash && !is_running => earlier,
            // Nothing vouches for what was built of it, whatever its time says.
            _ => SystemTime::now(),
        };
        if wanted != time {
            fs::File::open(root.join(&path))
                .and_then(|file| file.set_modified(wanted))
                .with_context(|| {
                    format!("cannot touch {path:?}; give this checkout its own CARGO_TARGET_DIR")
                })?;
        }
    }
    if is_foreign {
        let owner = target.join(OWNER);
        fs::write(&owner, root.as_os_str().as_bytes())
            .with_context(|| format!("cannot write {owner:?}"))?;
    }
    Ok(is_foreign)
}

pub fn record(checkout: &Checkout) -> Result<()> {
    if is_owner(checkout) {
        let sources = serde_json::to_vec(&sources(&checkout.root)?)?;
        fs::write(checkout.target.join(RECORD), sources)?;
    }
    Ok(())
}

fn is_owner(checkout: &Checkout) -> bool {
    let owner = fs::read(checkout.target.join(OWNER));
    owner.is_ok_and(|it| it == checkout.root.as_os_str().as_bytes())
}

/// A build since the record, such as one by plain cargo, may have been of other sources.
fn valid_record(target: &Path) -> Option<Sources> {
    fn has_newer(path: &Path, time: SystemTime) -> bool {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        match path.symlink_metadata() {
            // `cargo xtask` has just built it.
            _ if name.starts_with("xtask") => false,
            Ok(it) if !it.is_dir() => it.modified().is_ok_and(|it| it > time),
            _ => entries(path).is_ok_and(|all| all.iter().any(|it| has_newer(it, time))),
        }
    }
    let record = target.join(RECORD);
    let time = record.metadata().ok()?.modified().ok()?;
    let outputs =
        ["debug", "demo", "release"].map(|it| entries(&target.join(it)).unwrap_or_default());
    if outputs
        .iter()
        .flatten()
        .any(|it| it.is_dir() && has_newer(it, time))
    {
        return None;
    }
    serde_json::from_slice(&fs::read(record).ok()?).ok()
}

/// Folders too, since a build script can watch one.
fn sources(root: &Path) -> Result<Sources> {
    let (mut sources, mut waiting) = (Sources::new(), entries(root)?);
    waiting.retain(|it| it.is_file() || it.ends_with("docs") || it.join("Cargo.toml").is_file());
    while let Some(path) = waiting.pop() {
        if path.is_symlink() || path.ends_with("target") {
            continue;
        }
        let (time, mut hasher) = (path.metadata()?.modified()?, DefaultHasher::new());
        if path.is_dir() {
            let mut inside = entries(&path)?;
            inside.sort();
            inside
                .iter()
                .for_each(|it| it.file_name().hash(&mut hasher));
            waiting.extend(inside);
        } else {
            let content = fs::read(&path).with_context(|| format!("cannot read {path:?}"))?;
            let knows_its_place = String::from_utf8_lossy(&content).contains(OWN_FOLDER);
            (content, knows_its_place.then_some(root)).hash(&mut hasher);
        }
        sources.insert(path.strip_prefix(root)?.into(), (hasher.finish(), time));
    }
    Ok(sources)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const FILES: [&str; 3] = ["Cargo.toml", "changed.rs", "placed.rs"];

    fn write(path: &Path, text: &str, time: SystemTime) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
        fs::File::open(path).unwrap().set_modified(time).unwrap();
    }

    fn clone(folder: &Path, name: &str) -> Checkout {
        let (root, target) = (folder.join(name), folder.join("target"));
        for (file, text) in FILES.iter().zip(["", name, OWN_FOLDER]) {
            write(&root.join("crate").join(file), text, SystemTime::UNIX_EPOCH);
        }
        fs::create_dir_all(&target).unwrap();
        Checkout {
            root,
            target,
            cache: folder.into(),
            prebuilt: None,
        }
    }

    /// Which of `FILES` cargo would take for changed in a second checkout.
    fn changed_after(between: impl FnOnce(&Path)) -> [bool; 3] {
        let folder = tempfile::tempdir().unwrap();
        let [first, second] = ["first", "second"].map(|it| clone(folder.path(), it));
        assert!(claim(&first).unwrap() && !claim(&first).unwrap());
        record(&first).unwrap();
        between(&first.target);
        assert!(claim(&second).unwrap());
        let [before, after] = [first, second].map(|it| sources(&it.root).unwrap());
        FILES
            .map(|it| Path::new("crate").join(it))
            .map(|it| after[&it].1 > before[&it].1)
    }

    #[test]
    fn another_checkout_rebuilds_what_differs_or_knows_its_folder() {
        assert_eq!(changed_after(|_| ()), [false, true, true]);
    }

    #[test]
    fn new_content_with_an_old_time_is_rebuilt() {
        let folder = tempfile::tempdir().unwrap();
        let checkout = clone(folder.path(), "only");
        claim(&checkout).unwrap();
        record(&checkout).unwrap();
        let file = checkout.root.join("crate/changed.rs");
        write(&file, "restored", SystemTime::UNIX_EPOCH);
        claim(&checkout).unwrap();
        assert!(file.metadata().unwrap().modified().unwrap() > SystemTime::UNIX_EPOCH);
    }

    #[test]
    fn a_build_that_left_no_record_voids_the_last_one() {
        let later = SystemTime::now() + Duration::from_secs(3600);
        let build = |target: &Path| write(&target.join("debug/deps/libcrate.rlib"), "", later);
        assert_eq!(changed_after(build), [true; 3]);
    }
}
