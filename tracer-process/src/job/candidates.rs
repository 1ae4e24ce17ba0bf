//! Finds the processes of this machine that could be traced.

use anyhow::{Context, Result, bail};
use nix::unistd::geteuid;

use super::{Job, LibraryKind, NEEDS_ROOT};

pub struct Candidate {
    pub pid: u32,
    pub command: String,
    /// The first that it has loaded, of PyTorch, TensorFlow and JAX.
    pub framework: Option<&'static str>,
    pub has_cuda: bool,
    /// Its children with the same command, such as DataLoader workers, which are not listed.
    pub copies: usize,
}

/// In order of pid. It is an error if there is none.
pub fn candidates() -> Result<Vec<Candidate>> {
    let processes = procfs::process::all_processes().context("cannot list /proc")?;
    let found = processes.flatten().filter_map(|process| {
        let job = Job::open(process.pid as u32).ok()?;
        let kinds: Vec<_> = job.libraries().ok()?.iter().map(|it| it.kind).collect();
        kinds.iter().find(|it| it.is_traceable())?;
        let framework = kinds.iter().find_map(|it| it.framework());
        let candidate = Candidate {
            pid: job.pid(),
            command: job.command(),
            // PyTorch's usual build loads the runtime even where there is no driver.
            has_cuda: kinds.contains(&LibraryKind::CudaDriver) || framework.is_none(),
            framework,
            copies: 0,
        };
        Some((process.stat().ok()?.ppid as u32, candidate))
    });
    let found: Vec<_> = found.collect();
    let is_copy_of = |(parent, child): &(u32, Candidate), other: &Candidate| {
        *parent == other.pid && child.command == other.command
    };
    // A launcher that forks its ranks has no device, and they have.
    let is_worker = |it: &(u32, Candidate)| {
        (found.iter()).any(|(_, other)| is_copy_of(it, other) && other.has_cuda == it.1.has_cuda)
    };
    let listed = found
        .iter()
        .filter(|it| !is_worker(it))
        .map(|(_, it)| Candidate {
            command: it.command.clone(),
            copies: (found.iter())
                .filter(|child| is_copy_of(child, it) && is_worker(child))
                .count(),
            ..*it
        });
    let mut listed: Vec<_> = listed.collect();
    listed.sort_by_key(|it| it.pid);
    match listed.is_empty() {
        true if geteuid().is_root() => {
            bail!("no process has loaded libtorch, TensorFlow, JAX or CUDA: start the job first")
        }
        true => bail!(
            "none of your processes has loaded libtorch, TensorFlow, JAX or CUDA: to see other users', {NEEDS_ROOT}"
        ),
        false => Ok(listed),
    }
}
