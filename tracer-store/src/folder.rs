//! A trace's folder, held by descriptor. Every write goes through here.
//!
//! The writer may be root, in a place that others can change. So the path is resolved once, and no
//! symbolic link within the folder is ever followed.

use std::ffi::OsStr;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{self, AtFlags, CWD, Dir, FileType, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;

use crate::Error;

const MAX_LINKS: u32 = 40;
const NO_LINK: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC);

#[derive(Debug)]
pub struct Folder {
    /// For messages. It may have come to mean another folder.
    path: PathBuf,
    parent: OwnedFd,
    own: OwnedFd,
}

impl Folder {
    /// `mode` is cut down by the umask.
    pub fn create(path: &Path, mode: u32) -> io::Result<Self> {
        let name = path.file_name().ok_or(ErrorKind::AlreadyExists)?;
        let parent = parent_of(path)?;
        fs::mkdirat(&parent, name, Mode::from(mode))?;
        let (path, own) = (path.to_owned(), enter(&parent, name)?);
        Ok(Self { path, parent, own })
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        let name = path.file_name().ok_or(ErrorKind::InvalidInput)?;
        let parent = parent_of(path)?;
        let (path, own) = (path.to_owned(), enter(&parent, name)?);
        Ok(Self { path, parent, own })
    }

    pub fn for_writing(path: &Path) -> Result<Self, Error> {
        Self::open(path).map_err(|cause| Error::Write {
            path: path.to_owned(),
            cause,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// For a folder that has just been made. One with contents has been put in its place.
    pub fn give_to(&self, user: u32, group: u32) -> io::Result<()> {
        if !names_in(&self.own).is_empty() {
            return Err(ErrorKind::DirectoryNotEmpty.into());
        }
        let (user, group) = (Uid::from_raw(user), Gid::from_raw(group));
        Ok(fs::fchown(&self.own, Some(user), Some(group))?)
    }

    /// Whether it belongs to whoever our files do, which a network file system decides for itself.
    pub fn is_ours(&self) -> io::Result<bool> {
        let (name, file) = hidden_file(&self.own)?;
        fs::unlinkat(&self.own, name, AtFlags::empty())?;
        Ok(file.metadata()?.uid() == fs::fstat(&self.own)?.st_uid)
    }

    /// What other users than root can still write to its disk, if the disk tells.
    pub fn free_bytes(&self) -> Option<u64> {
        let disk = fs::fstatvfs(&self.own).ok()?;
        (disk.f_blocks > 0).then(|| disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    /// Puts a file in place whole or not at all. Several hosts may do that to one path at once.
    pub(crate) fn publish(&self, within: &str, bytes: &[u8]) -> Result<(), Error> {
        self.publish_with(within, |file| file.write_all(bytes))
            .map(drop)
    }

    /// `fill` gets the file under a hidden name, which no reader's glob matches.
    pub(crate) fn publish_with(
        &self,
        within: &str,
        fill: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> Result<File, Error> {
        let publish = || {
            let (folder, name) = self.place(within, true)?;
            let (hidden, mut file) = hidden_file(&folder)?;
            fill(&mut file)
                .and_then(|()| Ok(fs::renameat(&folder, &hidden, &folder, name)?))
                .inspect_err(|_| {
                    // Half a file is of no use, and the disk may need the room.
                    let _ = fs::unlinkat(&folder, &hidden, AtFlags::empty());
                })?;
            Ok(file)
        };
        publish().map_err(|cause| self.cannot_write(within, cause))
    }

    pub(crate) fn file(&self, within: &str) -> io::Result<File> {
        let (folder, name) = self.place(within, false)?;
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | NO_LINK;
        Ok(fs::openat(folder, name, flags, Mode::empty())?.into())
    }

    /// Gives a file a second name, unless that is taken.
    pub(crate) fn link(&self, from: &str, to: &str) -> io::Result<()> {
        let ((from_folder, from), (to_folder, to)) =
            (self.place(from, false)?, self.place(to, true)?);
        match fs::linkat(from_folder, from, to_folder, to, AtFlags::empty()) {
            Err(Errno::EXIST) => Ok(()),
            linked => Ok(linked?),
        }
    }

    pub(crate) fn names(&self, within: &str) -> Vec<String> {
        let folder = self.place(within, false);
        let folder = folder.and_then(|(above, name)| enter(&above, name.as_ref()));
        folder.map_or(Vec::new(), |it| names_in(&it))
    }

    /// It is no error if the file has gone already.
    pub(crate) fn remove(&self, within: &str) -> Result<(), Error> {
        let place = self.place(within, false);
        match place.and_then(|(folder, name)| Ok(fs::unlinkat(folder, name, AtFlags::empty())?)) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => {
                Err(self.cannot_write(within, cause))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn remove_if_empty(&self, within: &str) {
        if let Ok((folder, name)) = self.place(within, false) {
            let _ = fs::unlinkat(folder, name, AtFlags::REMOVEDIR);
        }
    }

    /// As far as it can. The caller is already reporting why there is no trace, which matters more.
    pub fn remove_all(&self) {
        empty(&self.own, 2);
        let name = self.path.file_name().unwrap_or_default();
        let _ = fs::unlinkat(&self.parent, name, AtFlags::REMOVEDIR);
    }

    pub(crate) fn cannot_write(&self, within: &str, cause: io::Error) -> Error {
        let path = self.path.join(within);
        Error::Write { path, cause }
    }

    /// The folder that holds a path, and the path's last name.
    fn place<'a>(&self, within: &'a str, makes: bool) -> io::Result<(OwnedFd, &'a str)> {
        let mut names = within.split('/');
        let last = names.next_back().unwrap_or_default();
        let mut folder = self.own.try_clone()?;
        for name in names {
            folder = match enter(&folder, name.as_ref()) {
                Err(cause) if makes && cause.kind() == ErrorKind::NotFound => {
                    match fs::mkdirat(&folder, name, Mode::from(0o755)) {
                        Ok(()) | Err(Errno::EXIST) => enter(&folder, name.as_ref())?,
                        Err(cause) => return Err(cause.into()),
                    }
                }
                entered => entered?,
            };
        }
        Ok((folder, last))
    }
}

fn enter(folder: &OwnedFd, name: &OsStr) -> io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | NO_LINK;
    fs::openat(folder, name, flags, Mode::empty()).map_err(|cause| {
        match fs::readlinkat(folder, name, []) {
            Ok(_) => io::Error::other(format!("{name:?} is a symbolic link")),
            Err(_) => cause.into(),
        }
    })
}

fn hidden_file(folder: &OwnedFd) -> io::Result<(String, File)> {
    let name = format!(".{}.tmp", random_tag());
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | NO_LINK;
    let file = fs::openat(folder, &name, flags, Mode::from(0o644))?;
    Ok((name, file.into()))
}

fn names_in(folder: &OwnedFd) -> Vec<String> {
    let entries = Dir::read_from(folder).into_iter().flatten().flatten();
    let names = entries.map(|it| it.file_name().to_string_lossy().into_owned());
    names.filter(|it| it != "." && it != "..").collect()
}

fn empty(folder: &OwnedFd, depth: u32) {
    for name in names_in(folder) {
        let inner = enter(folder, name.as_ref()).ok().filter(|_| depth > 0);
        inner.iter().for_each(|it| empty(it, depth - 1));
        let kind = inner.map_or(AtFlags::empty(), |_| AtFlags::REMOVEDIR);
        let _ = fs::unlinkat(folder, name, kind);
    }
}

fn parent_of(path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let parent = path.parent().filter(|it| *it != Path::new(""));
    let parent = parent.unwrap_or(Path::new("."));
    // SAFETY: neither call takes a pointer, and an invalid id only asks for the present one.
    match unsafe { (libc::geteuid(), libc::setfsuid(u32::MAX) as u32) } {
        (0, writer) => {
            let start = if parent.is_absolute() { "/" } else { "." };
            let start = fs::openat(CWD, start, flags, Mode::empty())?;
            walk(start, parent, writer, &mut 0)
        }
        _ => Ok(fs::openat(CWD, parent, flags, Mode::empty())?),
    }
}

/// Follows only the links of root, and of the user whose rights the writes have.
fn walk(mut at: OwnedFd, path: &Path, writer: u32, links: &mut u32) -> io::Result<OwnedFd> {
    for name in path {
        let next = fs::openat(&at, name, OFlags::PATH | NO_LINK, Mode::empty())?;
        let status = fs::fstat(&next)?;
        if FileType::from_raw_mode(status.st_mode) != FileType::Symlink {
            at = next;
            continue;
        }
        if ![0, writer].contains(&status.st_uid) {
            let owner = status.st_uid;
            return Err(io::Error::other(format!(
                "{name:?} is a symbolic link of user {owner}, who could point it anywhere"
            )));
        }
        *links += 1;
        at = if *links > MAX_LINKS {
            return Err(Errno::LOOP.into());
        } else if fs::fstatfs(&next)?.f_type == fs::PROC_SUPER_MAGIC {
            // Such as `/proc/PID/root`, whose text does not say where it leads.
            fs::openat(&at, name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?
        } else {
            let target = fs::readlinkat(&next, "", [])?;
            walk(
                at,
                OsStr::from_bytes(target.as_bytes()).as_ref(),
                writer,
                links,
            )?
        };
    }
    Ok(at)
}

/// For the names of files, which writers on other hosts must not choose too.
pub(crate) fn random_tag() -> String {
    format!(
        "{:012x}",
        RandomState::new().hash_one(SystemTime::now()) >> 16
    )
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_that_are_planted_later_lead_no_write_astray() {
        let dir = tempfile::tempdir().unwrap();
        let [trace, moved, victim] = ["trace", "moved", "victim"].map(|it| dir.path().join(it));
        fs::create_dir(&victim).unwrap();
        fs::write(victim.join("file"), "precious").unwrap();
        let folder = Folder::create(&trace, 0o700).unwrap();
        fs::rename(&trace, &moved).unwrap();
        symlink(&victim, &trace).unwrap();
        symlink(&victim, moved.join("ops")).unwrap();
        symlink(victim.join("file"), moved.join("file")).unwrap();

        folder.publish("file", b"ours").unwrap();
        assert_eq!(fs::read(moved.join("file")).unwrap(), b"ours");
        let refusal = folder.publish("ops/file", b"ours").unwrap_err();
        assert!(refusal.to_string().contains("symbolic link"), "{refusal}");
        assert!(folder.remove("ops/file").is_err());
        assert!(Folder::open(&trace).is_err());
        folder.remove_all();
        assert_eq!(fs::read_dir(&victim).unwrap().count(), 1);
        assert_eq!(fs::read(victim.join("file")).unwrap(), b"precious");
    }
}
