//! What a capture needs of the job's libraries. Nothing here touches the job.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::Result;
use tracer_process::job::{Job, Library, LibraryKind, Mapped, open_regular, pid_options};

use super::Outcome;
use crate::probes::plan::{Brief, Role, Scope, plan};

const OLDEST_GLIBC: u32 = 28;
const MAX_READ_BYTES: u64 = 32 << 20;

fn find(libraries: &[Library], kind: LibraryKind) -> Option<&Library> {
    libraries.iter().find(|it| it.kind == kind)
}

/// The names of those besides PyTorch.
pub fn other_frameworks(libraries: &[Library]) -> Vec<&'static str> {
    let others = libraries.iter().filter(|it| it.kind != LibraryKind::Torch);
    let mut names: Vec<_> = others.filter_map(|it| it.kind.framework()).collect();
    names.dedup();
    names
}

pub fn driver(libraries: &[Library]) -> Outcome {
    match find(libraries, LibraryKind::CudaDriver) {
        Some(driver) => Outcome::ok(format!("the job has {}", driver.file.path.display())),
        None => Outcome::warning(
            "the job has not loaded libcuda, so it has no kernels to record",
            "if it should use a GPU, check torch.cuda.is_available() where it runs",
        ),
    }
}

pub fn torch(job: &Job, libraries: &[Library]) -> Outcome {
    const FIX: &str = "use one of PyTorch's own wheels, 2.4 or later";
    let workers = || pid_options(&job.traceable_descendants());
    let has_any = libraries.iter().any(|it| it.kind.is_traceable());
    if (job.is_launcher() || !has_any) && !workers().is_empty() {
        let fix = format!("examine a worker, with {}", workers());
        return Outcome::warning("this process only launches the job", fix);
    }
    let Some(torch) = find(libraries, LibraryKind::Torch) else {
        return match has_any {
            _ if !other_frameworks(libraries).is_empty() => Outcome::skipped("the job has none"),
            true => Outcome::skipped("the job has none, so it shows launches and no operators"),
            false => Outcome::failed(
                "the process has loaded none of libtorch, TensorFlow, JAX and CUDA",
                "pass the pid of the one that runs the model: `systrace top` lists them",
            ),
        };
    };
    let name = torch_version(job, torch).map_or("libtorch".into(), |it| format!("PyTorch {it}"));
    let (scope, step_on) = (Scope::Everything, None);
    let planned =
        (torch.file.open()).and_then(|it| plan(&it, torch.kind, &Brief { scope, step_on }));
    let plan = match planned {
        Ok(plan) => plan,
        Err(error) => return Outcome::failed(format!("{name} cannot be probed: {error:#}"), FIX),
    };
    let spans = plan
        .functions
        .iter()
        .filter(|it| matches!(it.role, Role::Span { .. }));
    let gaps = [&plan.gaps[..], &plan.gaps_without_stubs].concat();
    match spans.count() {
        0 => Outcome::failed(format!("{name} has no operator that can be probed"), FIX),
        count if gaps.is_empty() => Outcome::ok(format!("{name}: {count} operators to probe")),
        _ => Outcome::warning(
            format!("{name}, where uprobes serve: {}", gaps.join(". ")),
            FIX,
        ),
    }
}

fn torch_version(job: &Job, torch: &Library) -> Option<String> {
    let package = torch.file.path.parent()?.parent()?.strip_prefix("/").ok()?;
    let root = format!("/proc/{}/root", job.pid());
    let file = open_regular(&Path::new(&root).join(package).join("version.py"));
    number_after("__version__ = '", file)
}

pub fn glibc(job: &Job) -> Outcome {
    let fix = "run the job on a distribution with glibc 2.28 or later, or pass --no-inject";
    let is_libc = |it: &Mapped| it.stem() == b"libc";
    let libc = job
        .mapped_code()
        .unwrap_or_default()
        .into_iter()
        .find(is_libc);
    let Some(version) = libc.and_then(|it| number_after("release version ", it.open())) else {
        return Outcome::failed("the job has no glibc, which the sidecar needs", fix);
    };
    match version.split('.').nth(1).and_then(|it| it.parse().ok()) {
        Some(OLDEST_GLIBC..) => Outcome::ok(version),
        _ => Outcome::failed(format!("{version} is too old for the sidecar"), fix),
    }
}

/// The digits and dots that follow `label` in a file.
fn number_after(label: &str, file: Result<File>) -> Option<String> {
    let mut bytes = Vec::new();
    file.ok()?
        .take(MAX_READ_BYTES)
        .read_to_end(&mut bytes)
        .ok()?;
    let rest = &bytes[memchr::memmem::find(&bytes, label.as_bytes())? + label.len()..];
    let number = rest
        .iter()
        .take(16)
        .take_while(|it| it.is_ascii_digit() || **it == b'.');
    let number: String = number.map(|&it| char::from(it)).collect();
    Some(number.trim_end_matches('.').to_owned()).filter(|it| !it.is_empty())
}
