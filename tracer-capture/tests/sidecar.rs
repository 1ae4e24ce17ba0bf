//! The sidecar against the simulated GPU, whose CUPTI aborts a job that is treated wrongly.

#[path = "rig/gpu.rs"]
mod gpu;
#[path = "rig/python.rs"]
mod python;
mod rig;

use std::collections::HashSet;
use std::process::Command;
use std::thread;
use std::time::SystemTime;

use gpu::{Capture, PROGRAMS, command};
use rig::{Job, eventually};
use tracer_capture::sidecar::{Orders, Sidecar, State};
use tracer_store::event::{CallClass, DeviceEvent, TransferKind};
use tracer_store::losses::Loss;

#[test]
fn a_launched_job_is_recorded_from_its_first_kernel_to_its_last() {
    let (mut job, mut capture) = Capture::launch(command(&[("SIMGPU_CUPTI_START_MS", "300")]));
    let pid = job.pid;
    assert_eq!(capture.poll(), State::Waiting);
    for line in ["launch 1000", "transfer", "sync", "replay 5"] {
        job.tell(line);
    }
    job.finish();
    assert_eq!(capture.await_end(), None);
    capture.expect_kernels(1005);

    let kernel = capture.kernels().next().unwrap();
    assert_eq!(capture.names.get(kernel.name), "_Z4axpyPf");
    assert_eq!(
        (kernel.grid, kernel.block, kernel.shared_memory),
        ([2, 3, 4], [32, 1, 1], 64)
    );
    assert_eq!(
        capture
            .kernels()
            .filter(|it| it.execution.graph_id != 0)
            .count(),
        5
    );
    assert!(capture.calls().all(|call| call.tid.0 == pid));
    let calls: HashSet<_> = capture
        .calls()
        .map(|it| (capture.names.get(it.name), it.class))
        .collect();
    let expected = [
        ("cudaLaunchKernel", CallClass::Launch),
        ("cudaGraphLaunch", CallClass::GraphLaunch),
        ("cudaMemcpy", CallClass::Copy),
        ("cudaMemcpyAsync", CallClass::Copy),
        ("cudaMemsetAsync", CallClass::Memset),
        ("cudaDeviceSynchronize", CallClass::Sync),
    ];
    assert_eq!(calls, expected.into());

    let (mut copies, mut devices) = (Vec::new(), Vec::new());
    for event in &capture.events {
        match event {
            DeviceEvent::Copy(copy) => copies.push((copy.bytes, copy.kind, copy.pageable)),
            DeviceEvent::Device(device) => devices.push(device),
            _ => {}
        }
    }
    copies.sort_by_key(|&(bytes, ..)| bytes);
    let expected = [
        (100, TransferKind::Memset, None),
        (200, TransferKind::DeviceToHost, Some(false)),
        (300, TransferKind::HostToDevice, Some(true)),
    ];
    assert_eq!(copies, expected);
    assert_eq!(devices.len(), 1);
    assert!(devices[0].name.to_lowercase().contains("simulated"));
    assert_eq!(devices[0].compute_capability, (8, 0));
}

#[test]
fn only_the_launched_process_takes_the_channel_also_after_exec() {
    let (mut job, mut capture) = Capture::launch(command(&[]));
    for line in ["spawn", "exec", "launch 10", "fork", "spawn", "launch 10"] {
        job.tell(line);
    }
    assert_eq!(capture.stop(), None);
    capture.expect_kernels(20);

    let mut later = Capture::attach(job.pid);
    job.tell("launch 4");
    later.stop();
    later.expect_kernels(4);
    job.finish();
}

#[test]
fn another_tools_injection_is_not_overwritten() {
    let mut command = command(&[("CUDA_INJECTION64_PATH", "/opt/tool.so")]);
    let error = Sidecar::for_launch(&mut command, rig::DEVICE, &Default::default())
        .err()
        .unwrap()
        .to_string();
    assert!(error.contains("/opt/tool.so") && error.contains("unset it"));
}

#[test]
fn the_toolkits_cupti_is_found_where_none_is_mapped() {
    let (mut job, mut capture) = Capture::launch(Command::new(&PROGRAMS.without_cupti));
    job.tell("launch 5");
    job.finish();
    capture.await_end();
    capture.expect_kernels(5);
}

#[test]
fn records_arrive_while_the_capture_runs_and_cupti_is_finalized_after_it() {
    let mut job = Job::running(&[]);
    let mut capture = Capture::attach(job.pid);
    job.tell("launch 50");
    eventually(|| {
        capture.poll();
        (capture.kernels().count() == 50).then_some(())
    });
    assert_eq!(capture.stop(), None);
    capture.expect_kernels(50);
    assert_eq!(job.ask("finalizes"), 0, "an idle job has made no call yet");
    job.tell("launch 1");
    assert_eq!(
        [
            job.ask("finalizes"),
            job.ask("cupti_active"),
            job.ask("subscribed")
        ],
        [1, 0, 0]
    );
    job.finish();
}

#[test]
fn cupti_waits_for_cuda_and_starts_on_our_own_thread() {
    let mut job = Job::spawn(&mut command(&[("SIMGPU_CUPTI_START_MS", "3000")]));
    job.tell("cupti_active");
    let mut capture = Capture::new(Sidecar::inject(job.pid, rig::DEVICE).unwrap());
    assert_eq!(capture.poll(), State::Waiting);
    job.tell("launch 1");
    eventually(|| (capture.poll() == State::Starting).then_some(()));
    job.tell("launch 1");
    assert_eq!(capture.poll(), State::Starting);
    job.finish();
    assert_eq!(capture.await_end(), None);
}

#[test]
fn stopping_waits_for_launched_work_and_counts_what_takes_too_long() {
    for (kernel_ns, kernels, losses) in [
        ("50000000", 4, vec![]),
        ("100000000000", 0, vec![(Loss::Unfinished, 4)]),
    ] {
        let mut job = Job::running(&[("SIMGPU_KERNEL_NS", kernel_ns)]);
        let mut capture = Capture::attach(job.pid);
        job.tell("launch 4");
        assert_eq!(capture.stop(), None);
        assert_eq!(capture.sidecar.take_losses(), losses);
        capture.expect_kernels(kernels);
    }
}

#[test]
fn repeated_captures_leave_nothing_behind() {
    for threads in [0, 4] {
        let mut job = Job::running(&[]);
        (0..threads).for_each(|_| job.tell("keep-launching"));
        let mut holdings = Vec::new();
        for _ in 0..25 {
            let mut capture = Capture::attach(job.pid);
            assert_eq!(capture.stop(), None);
            assert!(capture.kernels().all(|kernel| kernel.execution.end_ns != 0));
            job.await_no_sidecar_thread();
            holdings.push(job.holdings());
        }
        // CUPTI's own thread may still be on its way out.
        let least = |some: &[_]| some.iter().map(|it: &[_; 3]| [it[0], it[1]]).min();
        assert_eq!(least(&holdings[20..]), least(&holdings[..5]));
        // The allocator's own mappings come and go.
        assert!(holdings[24][2] < holdings[4][2] + 10, "{holdings:?}");
        job.tell("sync");
        eventually(|| (job.ask("cupti_active") == 0).then_some(()));
        job.finish();
    }
}

#[test]
fn old_cupti_is_switched_off_but_not_finalized() {
    let mut job = Job::running(&[("SIMGPU_CUPTI_VERSION", "18")]);
    for _ in 0..2 {
        let mut capture = Capture::attach(job.pid);
        job.tell("launch 100");
        assert!(capture.stop().unwrap().contains("stays attached"));
        capture.expect_kernels(100);
        assert_eq!(
            capture.calls().count(),
            100,
            "cudaGetDevice is not forwarded"
        );
    }
    let buffers = job.ask("buffers_requested");
    job.tell("launch 100");
    assert_eq!(job.ask("buffers_requested"), buffers);
    assert_eq!([job.ask("finalizes"), job.ask("subscribed")], [0, 0]);
    job.finish();
}

#[test]
fn old_cupti_lingers_through_a_pause() {
    let job = Job::running(&[("SIMGPU_CUPTI_VERSION", "18")]);
    let mut capture = Capture::attach(job.pid);
    assert!(!capture.sidecar.cupti_lingers());
    capture.sidecar.order(Orders::default());
    eventually(|| matches!(capture.poll(), State::Paused { .. }).then_some(()));
    assert!(capture.sidecar.cupti_lingers());
    assert!(capture.stop().unwrap().contains("stays attached"));
    job.finish();
}

#[test]
fn a_subscribed_rival_makes_cupti_unavailable() {
    let mut job = Job::running(&[]);
    job.tell("rival-subscribes");
    let state = Capture::new(Sidecar::inject(job.pid, rig::DEVICE).unwrap()).await_start();
    assert!(matches!(&state, State::Unavailable(why) if why.contains("another profiler")));
    job.tell("launch 5");
    job.finish();
}

#[test]
fn a_rival_that_takes_over_is_reported_and_left_running() {
    for when in ["before", "during", "during, while idle", "after"] {
        let mut job = Job::running(&[]);
        if when == "before" {
            job.tell("rival-starts");
            job.tell("launch 5");
        }
        let mut capture = Capture::attach(job.pid);
        capture.await_device();
        if when == "during" {
            job.tell("launch 5");
        }
        if when.starts_with("during") {
            job.tell("rival-starts");
        }
        let note = capture.stop();
        assert_eq!(
            note.is_some_and(|note| note.contains("another profiler")),
            when != "after"
        );
        if when == "after" {
            job.tell("rival-starts");
        }
        job.tell("launch 5");
        assert_eq!(
            [job.ask("finalizes"), job.ask("subscribed")],
            [0, 0],
            "{when}"
        );
        assert_eq!(job.ask("rival-flushes") > 0, when != "before", "{when}");
        job.finish();
    }
}

#[test]
fn a_profiler_that_starts_gets_cupti_and_all_its_kernels() {
    let releases = ["22", "26", "130001"];
    for (release, subscribes) in releases
        .into_iter()
        .flat_map(|it| [(it, true), (it, false)])
    {
        for when in ["during", "in a pause", "just after"] {
            println!("{release}, subscribes: {subscribes}, {when}");
            let mut job = Job::running(&[("SIMGPU_CUPTI_VERSION", release)]);
            let mut capture = Capture::attach(job.pid);
            job.tell("launch 5");
            if when == "in a pause" {
                capture.sidecar.order(Orders::default());
                eventually(|| matches!(capture.poll(), State::Paused { .. }).then_some(()));
            } else if when == "just after" {
                capture.stop();
                job.await_no_sidecar_thread();
            }
            if subscribes {
                job.tell("profiler-subscribes");
            }
            job.tell("profiler-starts");
            job.tell("launch 7");
            if when != "just after" {
                capture.sidecar.order(rig::DEVICE);
                let why = eventually(|| match capture.poll() {
                    State::Unavailable(why) => Some(why),
                    _ => None,
                });
                assert!(why.contains("gave way"), "{why}");
                capture.poll();
                capture.sidecar.stop();
                job.await_no_sidecar_thread();
            }
            capture.expect_kernels(5);
            job.tell("launch 2");
            assert_eq!(job.ask("profiler-counts"), 9);
            assert_eq!(job.ask("subscribed"), u64::from(subscribes));
            job.finish();
        }
    }
}

#[test]
fn a_profiler_that_comes_while_cupti_starts_waits_its_turn() {
    let mut job = Job::running(&[("SIMGPU_CUPTI_START_MS", "300")]);
    let mut capture = Capture::new(Sidecar::inject(job.pid, rig::DEVICE).unwrap());
    eventually(|| (capture.poll() != State::Waiting).then_some(()));
    for line in ["profiler-subscribes", "profiler-starts", "launch 7"] {
        job.tell(line);
    }
    assert_eq!(job.ask("profiler-counts"), 7);
    job.finish();
}

#[test]
fn kernel_records_are_ended_by_finalizing_where_disabling_them_can_deadlock() {
    for (release, disables) in [("24", 0), ("28", 0), ("130000", 0), ("130001", 1)] {
        let mut job = Job::running(&[("SIMGPU_CUPTI_VERSION", release)]);
        job.tell("keep-launching");
        assert_eq!(Capture::attach(job.pid).stop(), None);
        eventually(|| (job.ask("cupti_active") == 0).then_some(()));
        assert_eq!(job.ask("kernel_disables"), disables, "{release}");
        job.finish();
    }
}

#[test]
fn a_thread_for_each_request_loses_no_kernel() {
    let mut job = Job::running(&[]);
    let mut capture = Capture::attach(job.pid);
    job.tell("serve 5000");
    assert_eq!(capture.stop(), None);
    capture.expect_kernels(5000);
    job.finish();
}

#[test]
fn a_cupti_that_cannot_be_refused_a_buffer_has_each_record_read() {
    // More records than the pool holds, none of which is complete when the capture ends.
    const KERNELS: u64 = 700_000;
    let settings = [
        ("SIMGPU_CUPTI_VERSION", "26"),
        ("SIMGPU_KERNEL_NS", "100000000000"),
    ];
    let mut job = Job::running(&settings);
    let mut capture = Capture::attach(job.pid);
    job.tell("replay 1000");
    job.tell("replay-again 699");
    assert_eq!(capture.stop(), None);
    assert!(job.ask("buffers_requested") > 256);
    assert_eq!(capture.sidecar.take_losses(), [(Loss::Unfinished, KERNELS)]);
}

#[test]
fn a_device_has_the_uuid_of_what_the_job_runs_on() {
    for setting in [("SIMGPU_HIDDEN_DEVICES", "2"), ("SIMGPU_MIG", "1")] {
        let mut job = Job::running(&[setting]);
        let mut capture = Capture::attach(job.pid);
        assert_eq!(capture.stop(), None);
        let [.., high, low] = capture.sidecar.uuid_of(0).unwrap();
        assert_eq!(
            u64::from(u16::from_be_bytes([high, low])),
            job.ask("uuid 0")
        );
        assert_eq!(capture.sidecar.uuid_of(1), None);
        job.finish();
    }
}

#[test]
fn the_clock_of_wsl_is_converted() {
    let mut job = Job::running(&[("SIMGPU_WSL", "1")]);
    let mut capture = Capture::attach(job.pid);
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as i64;
    let (before, (), after) = (now(), job.tell("launch 20"), now());
    capture.stop();
    capture.expect_kernels(20);
    let launching = before - 1_000_000..after + 1_000_000;
    assert!(capture.calls().all(|it| launching.contains(&it.start_ns)));
    job.finish();
}

#[test]
fn a_clock_left_behind_by_a_rival_is_converted() {
    let mut job = Job::running(&[]);
    job.tell("rival-sets-clock");
    let mut capture = Capture::attach(job.pid);
    job.tell("launch 20");
    capture.stop();
    capture.expect_kernels(20);
    job.finish();
}

#[test]
fn what_is_recorded_and_what_is_counted_add_up() {
    let mut job = Job::running(&[("SIMGPU_DROP_EVERY", "100"), ("SIMGPU_KERNEL_NS", "1")]);
    let mut capture = Capture::attach(job.pid);
    capture.await_device();
    // Nothing drains the ring meanwhile.
    job.tell("launch 400000");
    job.finish();
    assert_eq!(capture.await_end(), None);
    let losses = capture.sidecar.take_losses();
    assert_eq!(
        losses.iter().map(|loss| loss.0).collect::<Vec<_>>(),
        [Loss::CuptiFull, Loss::DroppedByCupti]
    );
    let recorded = (capture.kernels().count() + capture.calls().count()) as u64;
    assert_eq!(recorded + losses[0].1 + losses[1].1, 2 * 400_000);
    assert_eq!(capture.sidecar.take_losses(), []);
}

#[test]
fn a_job_that_skips_its_exit_handlers_is_reported() {
    let mut job = Job::running(&[]);
    let mut capture = Capture::attach(job.pid);
    job.tell("vanish");
    assert!(capture.await_end().unwrap().contains("is missing"));
}

#[test]
fn the_sidecar_leaves_when_its_tracer_is_killed() {
    if let Some(pid) = rig::traced_pid() {
        let _capture = Capture::attach(pid);
        println!("tracing");
        loop {
            thread::park();
        }
    }
    let mut job = Job::running(&[]);
    job.tell("keep-launching");
    drop(rig::tracer_process(
        "the_sidecar_leaves_when_its_tracer_is_killed",
        job.pid,
    ));
    eventually(|| (job.ask("finalizes") == 1).then_some(()));
    job.await_no_sidecar_thread();
    assert_eq!(Capture::attach(job.pid).stop(), None);
    job.finish();
}

#[test]
fn cupti_is_paused_and_restarted_by_order() {
    let mut job = Job::running(&[]);
    let mut capture = Capture::new(Sidecar::inject(job.pid, Orders::default()).unwrap());
    assert_eq!(capture.poll(), State::Paused { since_ns: 0 });
    let mut paused_ns = 0;
    for round in 1..=3 {
        capture.sidecar.order(rig::DEVICE);
        let live_ns = eventually(|| match capture.poll() {
            State::Live { since_ns } => Some(since_ns),
            _ => None,
        });
        assert!(live_ns > paused_ns);
        job.tell("launch 10");
        capture.sidecar.order(Orders::default());
        paused_ns = eventually(|| match capture.poll() {
            State::Paused { since_ns } => Some(since_ns),
            _ => None,
        });
        assert!(paused_ns > live_ns);
        job.tell("launch 7");
        assert_eq!([job.ask("finalizes"), job.ask("cupti_active")], [round, 0]);
    }
    assert!(!capture.sidecar.has_left() && !capture.sidecar.cupti_lingers());
    assert_eq!(capture.stop(), None);
    capture.expect_kernels(30);
    eventually(|| capture.sidecar.has_left().then_some(()));
    job.finish();
}

#[test]
fn work_that_is_launched_during_a_pause_is_no_loss() {
    let mut job = Job::running(&[("SIMGPU_KERNEL_NS", "100000000000")]);
    let mut capture = Capture::attach(job.pid);
    job.tell("launch 4");
    capture.sidecar.order(Orders::default());
    // The pause waits 3 s for those four.
    std::thread::sleep(std::time::Duration::from_millis(500));
    job.tell("launch 3");
    let paused_ns = eventually(|| match capture.poll() {
        State::Paused { since_ns } => Some(since_ns),
        _ => None,
    });
    assert_eq!(capture.stop(), None);
    let owed = capture.calls().filter(|it| it.start_ns < paused_ns).count();
    assert!(owed >= 4);
    assert_eq!(
        capture.sidecar.take_losses(),
        [(Loss::Unfinished, owed as u64)]
    );
}

#[test]
fn a_hundred_captures_leave_launching_threads_and_an_idle_job_as_they_were() {
    thread::scope(|scope| {
        for threads in [4, 0] {
            scope.spawn(move || {
                let mut job = Job::running(&[]);
                (0..threads).for_each(|_| job.tell("keep-launching"));
                let visit = |times| {
                    for _ in 0..times {
                        assert_eq!(Capture::attach(job.pid).stop(), None);
                        job.await_no_sidecar_thread();
                    }
                    job.holdings()
                };
                let ([threads, descriptors, mappings], after) = (visit(5), visit(95));
                // A thread that was just leaving may have been counted, either time.
                eventually(|| {
                    let [threads_now, descriptors_now, _] = job.holdings();
                    (threads_now <= threads && descriptors_now <= descriptors).then_some(())
                });
                // glibc keeps a few stacks and arenas for later threads.
                assert!(after[2] <= mappings + 16, "{mappings} became {after:?}");
                job.finish();
            });
        }
    });
}
