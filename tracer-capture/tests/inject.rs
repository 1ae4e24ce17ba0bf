//! Injection into programs that would notice any slip. They have no CUDA, so the sidecar loads
//! and waits.

mod rig;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, thread};

use nix::sys::ptrace;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rig::{Job, eventually};
use tracer_capture::sidecar::{Sidecar, State};

static AWKWARD: LazyLock<PathBuf> =
    LazyLock::new(|| rig::compile("awkward.c", "awkward", &["-g0"]));

fn start_with(command: &mut Command) -> Job {
    let mut job = Job::spawn(command);
    assert_eq!(job.line(), "ready");
    job
}

fn start(words: &[&str]) -> Job {
    start_with(Command::new(&*AWKWARD).args(words))
}

fn signal(job: &Job, signal: Signal) {
    kill(Pid::from_raw(job.pid as i32), signal).unwrap();
}

fn finish(job: &mut Job) {
    // A signal that comes just before a blocking call is lost on any program.
    eventually(|| {
        job.child.try_wait().unwrap().map(drop).or_else(|| {
            let _ = kill(Pid::from_raw(job.pid as i32), Signal::SIGTERM);
            None
        })
    });
    job.expect_success();
}

fn visit(job: &Job, times: usize) {
    for _ in 0..times {
        let mut sidecar = Sidecar::inject(job.pid, rig::DEVICE).unwrap();
        assert_eq!(sidecar.state(), State::Waiting);
        drop(sidecar);
        job.await_no_sidecar_thread();
    }
}

fn survives(words: &[&str], times: usize) {
    let mut job = start(words);
    visit(&job, times);
    finish(&mut job);
}

fn refusal(pid: u32) -> String {
    format!(
        "{:#}",
        Sidecar::inject(pid, rig::DEVICE).err().expect("a refusal")
    )
}

#[test]
fn blocked_calls_go_on_waiting() {
    for call in ["sleep", "read", "poll", "epoll", "futex", "suspend"] {
        survives(&[call], 3);
    }
}

#[test]
fn registers_flags_red_zone_errno_and_mask_are_kept() {
    survives(&["registers"], 20);
}

#[test]
fn allocating_jobs_are_not_corrupted_or_deadlocked() {
    survives(&["malloc"], 15);
    survives(&["malloc-threads"], 15);
}

#[test]
fn a_replaced_allocator_is_kept_out_of() {
    let library = rig::compile("allocator.c", "liblocking.so", &["-shared", "-fPIC"]);
    let mut job = start_with(
        Command::new(&*AWKWARD)
            .arg("malloc")
            .env("LD_PRELOAD", library),
    );
    visit(&job, 10);
    finish(&mut job);

    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/jobs/allocator.c");
    let program = rig::compile("awkward.c", "awkward-allocator", &[source]);
    let mut job = start_with(Command::new(&program).arg("sleep"));
    visit(&job, 1);
    finish(&mut job);
    let mut job = start_with(Command::new(&program).arg("malloc"));
    assert!(refusal(job.pid).contains("safe point"));
    finish(&mut job);
}

#[test]
fn jobs_that_load_libraries_are_not_deadlocked() {
    survives(&["dlopen-threads"], 15);
}

#[test]
fn a_spinning_wait_is_a_safe_point() {
    survives(&["spin"], 5);
}

#[test]
fn setuid_does_not_wait_for_our_thread() {
    survives(&["setuid"], 10);
}

#[test]
fn a_thread_that_holds_the_loaders_lock_is_left_alone() {
    let mut job = start(&["in-loader"]);
    let before = job.holdings();
    assert!(refusal(job.pid).contains("safe point"));
    assert_eq!(job.holdings(), before);
    finish(&mut job);
}

#[test]
fn every_signal_arrives() {
    let mut job = start(&["count-signals"]);
    let (pid, is_over) = (job.pid as i32, AtomicBool::new(false));
    let sent = thread::scope(|scope| {
        let sender = scope.spawn(|| {
            let mut sent = 0;
            while !is_over.load(Ordering::Relaxed) && sent < 200_000 {
                // SAFETY: sends a queued signal to our own child.
                sent += u32::from(unsafe { libc::kill(pid, libc::SIGRTMIN()) } == 0);
                thread::sleep(Duration::from_micros(100));
            }
            sent
        });
        visit(&job, 20);
        is_over.store(true, Ordering::Relaxed);
        sender.join().unwrap()
    });
    finish(&mut job);
    assert_eq!(job.line(), sent.to_string());
}

#[test]
fn nothing_accumulates() {
    let mut job = start(&["sleep"]);
    let [threads, descriptors, _] = job.holdings();
    visit(&job, 2);
    let settled = job.holdings();
    assert_eq!(settled[..2], [threads, descriptors]);
    visit(&job, 100);
    assert_eq!(job.holdings(), settled);
    finish(&mut job);
}

#[test]
fn a_second_capture_is_refused_until_the_first_ends() {
    let mut job = start(&["sleep"]);
    let mut first = Sidecar::inject(job.pid, rig::DEVICE).unwrap();
    assert!(refusal(job.pid).contains("another systrace capture"));
    first.stop();
    assert_eq!(first.state(), State::Left { note: None });
    visit(&job, 1);
    finish(&mut job);
}

#[test]
fn the_job_survives_its_tracer_being_killed_at_any_moment() {
    if let Some(pid) = rig::traced_pid() {
        println!("tracing");
        loop {
            let _ = Sidecar::inject(pid, rig::DEVICE);
        }
    }
    let mut random = fastrand::Rng::with_seed(7);
    let jobs = ["registers", "sleep"].map(|behaviour| {
        let job = start(&[behaviour]);
        let before = job.holdings();
        for _ in 0..40 {
            let name = "the_job_survives_its_tracer_being_killed_at_any_moment";
            let _tracer = rig::tracer_process(name, job.pid);
            thread::sleep(Duration::from_micros(random.u64(..6000)));
        }
        (job, before)
    });
    for (mut job, before) in jobs {
        visit(&job, 1);
        eventually(|| (job.holdings()[..2] == before[..2]).then_some(()));
        finish(&mut job);
    }
}

/// A cgroup for one process.
struct Freezer(PathBuf);

impl Freezer {
    fn folder(pid: u32) -> PathBuf {
        let mounts = procfs::mounts().unwrap();
        let mount = mounts.iter().find(|it| it.fs_vfstype == "cgroup2");
        let root = PathBuf::from(&mount.expect("cgroup2 is mounted").fs_file);
        root.join(format!("systrace-test-{pid}"))
    }

    fn of(process: &Job) -> Self {
        let folder = Self::folder(process.pid);
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join("cgroup.procs"), process.pid.to_string()).unwrap();
        Self(folder)
    }

    fn set(&self, is_frozen: bool) {
        fs::write(
            self.0.join("cgroup.freeze"),
            u8::from(is_frozen).to_string(),
        )
        .unwrap();
        self.wait_until(is_frozen);
    }

    fn wait_until(&self, is_frozen: bool) {
        let state = u8::from(is_frozen);
        let events = || fs::read_to_string(self.0.join("cgroup.events")).unwrap();
        eventually(|| events().contains(&format!("frozen {state}")).then_some(()));
    }
}

impl Drop for Freezer {
    fn drop(&mut self) {
        let _ = fs::write(self.0.join("cgroup.kill"), "1");
        eventually(|| fs::remove_dir(&self.0).ok());
    }
}

/// The kernel tells the tracing thread of each stop with `SIGCHLD`, which is the moment to freeze.
fn inject_and_freeze(pid: u32) {
    println!("tracing");
    io::stdin().read_line(&mut String::new()).unwrap();
    let switch = Freezer::folder(std::process::id()).join("cgroup.freeze");
    let switch = fs::File::create(switch).unwrap();
    let is_first = AtomicBool::new(true);
    let freeze = move || {
        if is_first.swap(false, Ordering::Relaxed) {
            let _ = (&switch).write(b"1");
        }
    };
    // SAFETY: the handler only swaps an atomic and writes to a file.
    unsafe { signal_hook::low_level::register(libc::SIGCHLD, freeze) }.unwrap();
    Sidecar::inject(pid, rig::DEVICE).unwrap();
}

#[test]
fn the_job_comes_through_a_freeze_while_its_thread_is_held() {
    if let Some(pid) = rig::traced_pid() {
        return inject_and_freeze(pid);
    }
    let name = "the_job_comes_through_a_freeze_while_its_thread_is_held";
    for behaviour in ["registers", "sleep"] {
        for (job_freezes, tracer_dies) in
            [(false, false), (false, true), (true, false), (true, true)]
        {
            let mut job = start(&[behaviour]);
            let mut tracer = rig::tracer_process(name, job.pid);
            let (of_job, of_tracer) = (Freezer::of(&job), Freezer::of(&tracer));
            let status = || fs::read_to_string(format!("/proc/{}/status", job.pid)).unwrap();
            let is_held = || status().contains("(tracing stop)");
            drop(tracer.child.stdin.take());
            of_tracer.wait_until(true);
            of_job.set(job_freezes);
            // Longer than the period of the timer that wakes a stopped tracer.
            thread::sleep(Duration::from_millis(100));
            assert!(is_held());
            match tracer_dies {
                true => tracer.child.kill().unwrap(),
                false => of_tracer.set(false),
            }
            eventually(|| (!is_held()).then_some(()));
            of_job.set(false);
            if !tracer_dies {
                tracer.expect_success();
            }
            eventually(|| Sidecar::inject(job.pid, rig::DEVICE).ok());
            finish(&mut job);
        }
    }
}

#[test]
fn a_contained_job_of_another_user_with_a_deleted_libc() {
    let folder = tempfile::tempdir().unwrap();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let libc = maps
        .split_whitespace()
        .find(|word| word.contains("/libc.so") || word.contains("/libc-"));
    fs::copy(libc.unwrap(), folder.path().join("libc.so.6")).unwrap();
    let mut command = Command::new(&*AWKWARD);
    command
        .args(["docker", "contained", "sleep"])
        .env("LD_LIBRARY_PATH", folder.path());
    let mut job = start_with(&mut command);
    drop(folder);
    let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", job.pid)).unwrap();
    job.pid = children.trim().parse().unwrap();
    let maps = fs::read_to_string(format!("/proc/{}/maps", job.pid)).unwrap();
    assert!(maps.contains("libc.so.6 (deleted)"));
    visit(&job, 3);
    finish(&mut job);
}

#[test]
fn dangerous_seccomp_filters_are_refused() {
    for (guard, cause) in [
        ("kill-memfd", "could kill it for calling memfd_create"),
        ("trap-exec-mappings", "could kill it for calling mmap"),
        ("deny-memfd", "forbids memfd_create"),
    ] {
        let mut job = start(&[guard, "docker", "sleep"]);
        let refusal = refusal(job.pid);
        assert!(
            refusal.contains(cause) && refusal.contains("--no-inject"),
            "{refusal}"
        );
        finish(&mut job);
    }
}

#[test]
fn a_tracer_inside_the_container_trusts_only_the_filter_that_it_shares() {
    let inside = || {
        let (code, k) = (libc::BPF_RET as u16, libc::SECCOMP_RET_ALLOW);
        let mut allow = libc::sock_filter {
            code,
            jt: 0,
            jf: 0,
            k,
        };
        let program = libc::sock_fprog {
            len: 1,
            filter: &mut allow,
        };
        // SAFETY: gives this thread, and what it starts, a filter that allows everything.
        let result =
            unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
        assert_eq!(result, 0);
        survives(&["sleep"], 1);
        let mut job = start(&["kill-memfd", "sleep"]);
        assert!(refusal(job.pid).contains("CAP_SYS_ADMIN"));
        finish(&mut job);
    };
    thread::spawn(inside).join().unwrap();
}

#[test]
fn the_loaders_complaint_is_passed_on() {
    let mut job = start(&["no-proc", "sleep"]);
    let before = job.holdings();
    assert!(refusal(job.pid).contains("No such file"));
    eventually(|| (job.holdings()[..2] == before[..2]).then_some(()));
    finish(&mut job);
}

#[test]
fn stopped_traced_and_missing_processes_are_refused() {
    let mut job = start(&["sleep"]);
    signal(&job, Signal::SIGSTOP);
    let status = || fs::read_to_string(format!("/proc/{}/status", job.pid)).unwrap();
    eventually(|| status().contains("(stopped)").then_some(()));
    assert!(refusal(job.pid).contains("kill -CONT"));
    signal(&job, Signal::SIGCONT);
    thread::scope(|scope| {
        scope.spawn(|| {
            ptrace::seize(Pid::from_raw(job.pid as i32), ptrace::Options::empty()).unwrap();
            assert!(refusal(job.pid).contains("already traced"));
        });
    });
    eventually(|| status().contains("TracerPid:\t0").then_some(()));
    finish(&mut job);
    assert!(refusal(job.pid).contains("no process has pid"));
}
