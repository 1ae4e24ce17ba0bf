//! What a process's command and environment say of its part in a distributed job.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use super::Job;

/// The first that is set counts, as torchrun under srun inherits Slurm's. No other is looked at.
const VARIABLES: [&str; 7] = [
    "RANK",
    "HOROVOD_RANK",
    "OMPI_COMM_WORLD_RANK",
    "PMIX_RANK",
    "PMI_RANK",
    "MV2_COMM_WORLD_RANK",
    "SLURM_PROCID",
];

/// Programs, and Python's modules. Some import torch, and none trains.
const LAUNCHERS: [&str; 14] = [
    "torchrun",
    "deepspeed",
    "horovodrun",
    "accelerate",
    "mpirun",
    "mpiexec",
    "torch.distributed.run",
    "torch.distributed.launch",
    "deepspeed.launcher.runner",
    "deepspeed.launcher.launch",
    "horovod.runner.launch",
    "accelerate.commands.launch",
    "vllm.entrypoints.openai.api_server",
    "sglang.launch_server",
];
/// With `serve`, these run their models in other processes.
const SERVERS: [&str; 2] = ["vllm", "sglang"];

/// What multiprocessing and Inductor start beside a worker.
const HELPERS: [&str; 2] = [
    "multiprocessing.resource_tracker",
    "_inductor/compile_worker/",
];
/// The name that a DataLoader's worker gives itself, from PyTorch 2.5.
const LOADER: &[u8] = b"pt_data_worker\n";

/// The rank in an environment. A child inherits it, so it is only a hint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hint {
    pub number: u32,
    pub variable: &'static str,
}

impl Hint {
    /// That of a command that we start.
    pub fn of_command(command: &Command) -> Option<Self> {
        Self::from(|name| setting(command, name)?.to_str()?.parse().ok())
    }

    pub fn in_environment(environment: &[u8]) -> Option<Self> {
        Self::from(|name| {
            let mut settings = environment.split(|&byte| byte == 0);
            let value =
                settings.find_map(|it| it.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
            str::from_utf8(value?).ok()?.parse().ok()
        })
    }

    fn from(value_of: impl Fn(&str) -> Option<u32>) -> Option<Self> {
        let set = |variable| {
            Some(Self {
                number: value_of(variable)?,
                variable,
            })
        };
        VARIABLES.into_iter().find_map(set)
    }
}

impl Job {
    /// From the environment that it was started with.
    pub fn hint(&self) -> Option<Hint> {
        Hint::in_environment(&self.read("environ").ok()?)
    }

    pub fn is_helper(&self) -> bool {
        let command = self.command();
        self.read("comm").is_ok_and(|it| it == LOADER)
            || HELPERS.iter().any(|it| command.contains(it))
    }

    pub fn is_launcher(&self) -> bool {
        let words = self.read("cmdline").unwrap_or_default();
        self.invitation.is_none()
            && is_launcher(words.split(|&byte| byte == 0).map(OsStr::from_bytes))
    }
}

pub fn is_launcher<'a>(command: impl IntoIterator<Item = &'a OsStr>) -> bool {
    let name = |word: &'a OsStr| {
        Path::new(word)
            .file_name()
            .and_then(OsStr::to_str)
            .unwrap_or("")
    };
    let mut names = command.into_iter().map(name);
    let program = match names.next() {
        Some(first) if first.starts_with("python") => loop {
            match names.next() {
                Some("-W" | "-X") => _ = names.next(),
                Some(option) if option.starts_with('-') => {}
                other => break other,
            }
        },
        first => first,
    };
    let serves = names.next() == Some("serve");
    program.is_some_and(|it| LAUNCHERS.contains(&it) || serves && SERVERS.contains(&it))
}

/// What the command would find in the variable, unless that is nothing.
pub fn setting(command: &Command, variable: &str) -> Option<OsString> {
    let setting = match command.get_envs().find(|(name, _)| *name == variable) {
        Some((_, value)) => value.map(Into::into),
        None => std::env::var_os(variable),
    };
    setting.filter(|value| !value.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_launcher_gives_the_rank() {
        let number = |it: &[u8]| Hint::in_environment(it).map(|it| it.number);
        assert_eq!(number(b"SLURM_PROCID=1\0LOCAL_RANK=2\0RANK=10\0"), Some(10));
        assert_eq!(number(b"RANK=first\0OMPI_COMM_WORLD_RANK=3\0"), Some(3));
        assert_eq!(number(b"RANKS=4\0LOCAL_RANK=2\0"), None);
    }

    #[test]
    fn only_the_program_makes_a_launcher() {
        let is = |command: &str| is_launcher(command.split(' ').map(OsStr::new));
        assert!(is("/env/bin/python3.11 /env/bin/torchrun train.py"));
        assert!(is("python -u -W ignore -m torch.distributed.run train.py"));
        assert!(is("python /env/bin/vllm serve gpt2"));
        assert!(!is("python /env/bin/vllm bench latency"));
        assert!(!is("python train.py --backend deepspeed"));
    }
}
