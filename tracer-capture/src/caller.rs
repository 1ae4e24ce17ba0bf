//! The user who ran sudo. systrace writes with that user's rights, and runs commands as that user.

use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, parent_id};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use nix::unistd::{
    Gid, Uid, User, geteuid, getgrouplist, setfsgid, setfsuid, setgroups, setresgid, setresuid,
};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

/// sudo gives these values of its own. Any other that we have was kept, or set on purpose.
const RESET: [&str; 6] = ["HOME", "LOGNAME", "MAIL", "PATH", "SHELL", "USER"];
const SUDO_PREFIX: &[u8] = b"SUDO_";

static CALLER: OnceLock<Caller> = OnceLock::new();

pub struct Caller {
    pub user: Uid,
    pub group: Gid,
    account: Option<User>,
    /// The process that started systrace.
    parent: u32,
}

impl Caller {
    /// `None` unless [`Self::assume`] has found one.
    pub fn get() -> Option<&'static Self> {
        CALLER.get()
    }

    /// From now on, files are made and changed with the caller's rights alone. Root's rights to
    /// read and to trace stay.
    ///
    /// # Safety
    /// The process must have one thread, since this sets `HOME`, and the rights are each thread's.
    pub unsafe fn assume() -> Result<()> {
        let Some(caller) = Self::named_by_sudo()? else {
            return Ok(());
        };
        let name = caller.account.as_ref().map(|it| CString::new(&*it.name));
        let groups = name.and_then(|name| getgrouplist(&name.ok()?, caller.group).ok());
        let switch = || {
            setgroups(&groups.unwrap_or(vec![caller.group]))?;
            caller.take_over_writes()
        };
        switch().with_context(|| {
            let user = caller.user;
            format!("cannot act for user {user}, who ran sudo (unset SUDO_UID to act as root)")
        })?;
        if let Some(account) = caller.account.as_ref().filter(|it| it.dir.is_dir()) {
            // SAFETY: there is no other thread.
            unsafe { env::set_var("HOME", &account.dir) };
        }
        CALLER.get_or_init(|| caller);
        Ok(())
    }

    fn named_by_sudo() -> Result<Option<Self>> {
        let id = |name: &str| -> Result<Option<u32>> {
            let Some(text) = env::var_os(name).filter(|_| geteuid().is_root()) else {
                return Ok(None);
            };
            let id = text.to_str().and_then(|it| it.parse().ok());
            let id = id.filter(|&it| it != u32::MAX);
            id.map(Some)
                .with_context(|| format!("{name} is {text:?}, which is no id: unset it"))
        };
        let Some(user) = id("SUDO_UID")?.filter(|&it| it != 0).map(Uid::from_raw) else {
            return Ok(None);
        };
        let account = User::from_uid(user).ok().flatten();
        let group = id("SUDO_GID")?.map(Gid::from_raw);
        let group = group.or(account.as_ref().map(|it| it.gid));
        Ok(Some(Self {
            user,
            group: group.context("SUDO_UID names an unknown user: set SUDO_GID too")?,
            account,
            parent: parent_id(),
        }))
    }

    fn take_over_writes(&self) -> Result<()> {
        setfsgid(self.group);
        setfsuid(self.user);
        // The call tells of failure only through what it returns the next time.
        ensure!(setfsuid(self.user) == self.user, "it takes CAP_SETUID");
        // The switch has dropped every capability over files.
        let mut sets = capabilities(None)?;
        sets.effective |= sets.permitted & CapabilitySet::DAC_READ_SEARCH;
        Ok(set_capabilities(None, sets)?)
    }

    /// Has this thread write as root for the length of `work`.
    pub fn as_root<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        setfsuid(Uid::from_raw(0));
        let result = work();
        self.take_over_writes().map_err(io::Error::other)?;
        result
    }

    /// Has `command` run as it would have without sudo.
    pub fn adopt(&self, command: &mut Command) {
        if let Some(account) = &self.account {
            command.envs([("USER", &account.name), ("LOGNAME", &account.name)]);
            command.envs([("HOME", &account.dir), ("SHELL", &account.shell)]);
        }
        for (name, value) in environment_before_sudo(self.parent) {
            if RESET.iter().any(|it| name == *it) || env::var_os(&name).is_none() {
                command.env(name, value);
            }
        }
        for (name, _) in env::vars_os().filter(|it| it.0.as_bytes().starts_with(SUDO_PREFIX)) {
            command.env_remove(name);
        }
        let (user, group) = (self.user, self.group);
        let switch = move || {
            setresgid(group, group, group)?;
            Ok(setresuid(user, user, user)?)
        };
        // SAFETY: both calls are safe between fork and exec.
        unsafe { command.pre_exec(switch) };
    }
}

/// Keeps from `command` the capabilities that systrace was given. They let it enter any process.
pub fn withhold_capabilities(command: &mut Command) {
    // The ambient set can hold nothing that the inheritable one lacks.
    let clear = || {
        let mut sets = capabilities(None)?;
        if !sets.inheritable.is_empty() {
            sets.inheritable = CapabilitySet::empty();
            set_capabilities(None, sets)?;
        }
        Ok(())
    };
    // SAFETY: both calls are safe between fork and exec.
    unsafe { command.pre_exec(clear) };
}

/// sudo waits as our parent, and still has it. Only the command gets it, and never root.
fn environment_before_sudo(parent: u32) -> Vec<(OsString, OsString)> {
    let read = |name| fs::read(format!("/proc/{parent}/{name}")).unwrap_or_default();
    if read("comm") != b"sudo\n" {
        return Vec::new();
    }
    let setting = |text: &[u8]| {
        let (name, value) = text.split_at(memchr::memchr(b'=', text).filter(|&it| it > 0)?);
        Some(
            [name, &value[1..]]
                .map(|it| OsStr::from_bytes(it).to_owned())
                .into(),
        )
    };
    let environment = read("environ");
    environment
        .split(|&it| it == 0)
        .filter_map(setting)
        .collect()
}
