"""The checks of what systrace assumes of the driver and CUPTI, beyond their documents."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from captures import libraries
from context import WINDOW_SECONDS, Context, job_of

from bench import report
from bench.audit import LOSSES, MissingSource, audit, require_tier
from bench.job import Job
from bench.plan import EBPF, PROFILER, STANDARD, TRANSFORMER
from bench.rounds import scratch_path
from jobs.failure import require

LAUNCHES = """
SELECT DISTINCT count(*) AS launches, count(op_id) AS with_op
FROM runtime_calls JOIN steps USING (step) WHERE class = 'launch' GROUP BY step
"""
NEW_KERNELS = """
SELECT count(CASE WHEN o.name = 'aten::atan_' THEN 1 END) AS loaded,
       count(CASE WHEN o.name = 'aten::sin_' THEN 1 END) AS run_while_captured,
       count(CASE WHEN origin = 'graph' THEN 1 END) AS replayed
FROM kernels k LEFT JOIN ops o ON o.id = k.op_id
"""
COUNTERS = """
SELECT name, min(value) AS least, max(value) AS most FROM counters WHERE device IS NOT NULL
GROUP BY name
"""
REQUESTS = """
SELECT count(*) AS ops, count(k.id) AS kernels, count(DISTINCT o.tid) AS threads
FROM ops o LEFT JOIN kernels k ON k.op_id = o.id WHERE o.name = 'aten::neg_'
"""
MEMSETS = """
SELECT c.device, c.bytes, c.start_ns, d.memory_bytes
FROM copies c LEFT JOIN devices d ON d.device = c.device WHERE c.bytes BETWEEN 1000 AND 1999
ORDER BY c.bytes
"""
DEVICE_DATA = """
SELECT (SELECT count(*) FROM kernels) AS kernels, (SELECT count(*) FROM losses) AS losses,
       (SELECT max(note) FROM sources WHERE source = 'cupti') AS note
"""


def probes_alone(context: Context) -> None:
    """Without CUPTI, the uprobes see each launch once, whichever library makes it."""
    with Job(TRANSFORMER) as job, job.training():
        for name, options in (("probes", ["--no-inject"]), ("cupti", ["--level", "minimal"])):
            with scratch_path("trace") as trace:
                context.systrace.attach(job.pid, WINDOW_SECONDS, trace, options)
                context.figures[name] = context.systrace.sql(trace, LAUNCHES)
                if name == "probes":
                    require_tier(context.systrace, trace, EBPF.tier)
    probes, cupti = ([it["launches"] for it in context.figures[it]] for it in ("probes", "cupti"))
    require(len(cupti) == 1 and probes == cupti, f"launches a step: {probes} by probe, not {cupti}")


def first_uses(context: Context) -> None:
    """A lazily loaded kernel is recorded, and a launch under stream capture runs nothing."""
    expected = {"loaded": 1, "run_while_captured": 0, "replayed": 3}
    with job_of("first_uses") as first, job_of("first_uses") as second:
        for variant, job in ((STANDARD, first), (EBPF, second)):
            with job.training(freely=False), scratch_path("trace") as trace:
                with context.systrace.attached(job.pid, trace, variant.options):
                    job.take_turn(40)
                require_tier(context.systrace, trace, variant.tier)
                [found] = context.systrace.sql(trace, NEW_KERNELS)
                losses = context.systrace.sql(trace, LOSSES)
            context.figures[variant.name] = found
            complaint = f"{variant.name}: the kernels are {found}, with losses {losses}"
            require(found == expected and not losses, complaint)


def stuck_device(context: Context) -> None:
    """A capture comes and goes while a kernel does not end, as in a job that hangs in NCCL."""
    with job_of("stuck") as job, job.training(freely=False), scratch_path("trace") as trace:
        with ThreadPoolExecutor() as pool:
            turn = pool.submit(job.take_turn, 40)
            time.sleep(WINDOW_SECONDS / 2)
            began = time.monotonic()
            context.systrace.attach(job.pid, WINDOW_SECONDS / 2, trace)
            context.figures.update(seconds=time.monotonic() - began, ended_first=not turn.done())
            context.figures["longest_step_ms"] = longest = max(turn.result()) / 1e6
        is_stuck = longest > 1000 or report.is_simulated(job.about["device"])
        require(is_stuck, "the kernel ended too soon to tell")
        # Otherwise the capture waited for the kernel, and would never leave a job that hangs.
        has_left = context.figures["ended_first"] or longest <= 1000
        require(has_left, "the capture lasted until the kernel had ended")
        job.take_turn(5)


def family(context: Context) -> None:
    """Under launch, children run unharmed and stay out of the trace, and NVTX ranges arrive."""
    workload = replace(TRANSFORMER, model="launchers:family")
    with scratch_path("trace") as trace:
        context.figures["stderr"] = context.systrace.launch(workload, 2 * WINDOW_SECONDS, trace)
        steps = audit(context.systrace, trace, workload.device, skip_steps=2).steps
        ranges = context.systrace.sql(trace, "SELECT id FROM ops WHERE name = 'family'")
        processes = context.systrace.sql(trace, "SELECT pid FROM processes")
    require(len(ranges) >= steps, f"{steps} steps have {len(ranges)} NVTX ranges")
    require(len(processes) == 1, f"the trace has {len(processes)} processes")


def last_gpu() -> str:
    """For `CUDA_VISIBLE_DEVICES`. It differs most from the number that the job then gives it."""
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return visible.split(",")[-1]
    ask = (
        "from ctypes import *; d, n = CDLL('libcuda.so.1'), c_int();"
        "d.cuInit(0); d.cuDeviceGetCount(byref(n)); print(n.value - 1)"
    )
    return subprocess.check_output([sys.executable, "-c", ask], text=True).strip()


def nvml(context: Context) -> None:
    """The job's GPU is found by its UUID with the others hidden, and its counters are in units."""
    context.figures["gpu"] = gpu = last_gpu()
    job = Job(TRANSFORMER, settings={"CUDA_VISIBLE_DEVICES": gpu})
    with job, job.training(), scratch_path("trace") as trace:
        capture = context.systrace.attach(job.pid, 2 * WINDOW_SECONDS, trace)
        rows = context.systrace.sql(trace, COUNTERS)
        [device] = context.systrace.sql(trace, "SELECT max(memory_bytes) AS bytes FROM devices")
    if not rows:
        raise MissingSource("the trace has no GPU counters", capture.stderr)
    context.figures.update({it["name"]: [it["least"], it["most"]] for it in rows})
    plausible = {
        "gpu_utilization": (0.01, 1),
        "gpu_memory_bytes": (1e6, 1.1 * device["bytes"]),
        "gpu_power_watts": (1, 3000),
        "gpu_sm_clock_mhz": (100, 5000),
    }
    if "MIG" in job.about["device"]:
        plausible = {"gpu_memory_bytes": plausible["gpu_memory_bytes"]}
    for name, (low, high) in plausible.items():
        most = context.figures.get(name, [0])[-1]
        require(low <= most <= high, f"{name} reaches {most}")


def rivals(context: Context) -> None:
    """torch.profiler gets its kernels in every order, and the trace says what it lacks."""
    seconds, orders = WINDOW_SECONDS / 4, ("before", "around", "during", "just after", "after")
    with ExitStack() as stack:
        for order, job in [(it, stack.enter_context(Job(TRANSFORMER))) for it in orders]:
            job.wait_until_warm()
            with scratch_path("trace") as trace:
                if order == "before":
                    rival = job.train(seconds, PROFILER.options)
                if order == "around":
                    with job.training(PROFILER.options) as rival:
                        context.systrace.attach(job.pid, seconds, trace)
                else:
                    with context.systrace.attached(job.pid, trace):
                        job.train(seconds)
                        if order == "during":
                            rival = job.train(seconds, PROFILER.options)
                if order != "just after":
                    job.train(seconds)
                if order.endswith("after"):
                    rival = job.train(seconds, PROFILER.options)
                [ours] = context.systrace.sql(trace, DEVICE_DATA)
                context.figures[order] = {**ours, "profilers_kernels": rival.kernels}
                require(rival.kernels, f"{order}: torch.profiler sees no kernels")
                note = ours.get("note") or ""
                require(order != "during" or "gave way" in note, f"during: the note is {note!r}")
                if order.endswith("after") or "profiler" not in note:
                    audit(context.systrace, trace, TRANSFORMER.device)


def many_threads(context: Context) -> None:
    """A thread for each request loses nothing, and outlives CUPTI's being flushed and disabled."""
    with Job(replace(TRANSFORMER, model="servers:thread_per_request")) as job:
        with job.training(freely=False), scratch_path("trace") as trace:
            with context.systrace.attached(job.pid, trace):
                job.take_turn(50)
            [found] = context.systrace.sql(trace, REQUESTS)
            losses = context.systrace.sql(trace, LOSSES)
        context.figures.update(found, libraries=libraries(job.pid))
        is_whole = found["ops"] == found["kernels"] == 5000 and not losses
        require(is_whole, f"5,000 requests gave {found}, with losses {losses}")
        for number in context.rounds(10):
            with job.training(), scratch_path("trace") as trace:
                context.systrace.attach(job.pid, WINDOW_SECONDS / 5, trace)
            context.figures["restarts"] = number + 1
        with job.training(freely=False):
            job.take_turn(2)


def driver_alone(context: Context) -> None:
    """With no libcudart to go by, CUPTI is found, and work has the right device and time."""
    # The wheel's CUPTI may be older than the driver.
    wheels = [it.parent for root in sys.path for it in Path(root).glob("nvidia/*/lib/libcupti.so*")]
    search = filter(None, [os.environ.get("LD_LIBRARY_PATH"), *map(str, wheels)])
    job = [sys.executable, str(Path(__file__).with_name("driver_job.py"))]
    with scratch_path("trace") as trace:
        command = [str(context.systrace.binary), "--baseline", "0", "-o", str(trace), "--", *job]
        environment = os.environ | {"LD_LIBRARY_PATH": ":".join(search)}
        done = subprocess.run(command, env=environment, capture_output=True, errors="replace")
        require(done.returncode == 0, f"the job ended with {done.returncode}", done.stderr)
        context.figures["memsets"] = rows = context.systrace.sql(trace, MEMSETS)
    told = json.loads(done.stdout.splitlines()[0])
    found = [(it["device"], it["bytes"], it.get("memory_bytes")) for it in rows]
    expected = [(device, 1000 + device, size) for device, size in enumerate(told["sizes"])]
    require(found == expected, f"the memsets are {found}, not {expected}", done.stderr)
    start_ns, end_ns = told["start_ns"] - 10**6, told["end_ns"] + 10**6
    is_in_time = all(start_ns < it["start_ns"] < end_ns for it in rows)
    require(is_in_time, f"the memsets are not within {start_ns} and {end_ns}")


def cupti_joins(context: Context) -> None:
    """The ways to tie a kernel to its launch, and their costs, as a plain client finds them."""
    client = [sys.executable, str(Path(__file__).with_name("cupti_client.py"))]
    done = subprocess.run(client, capture_output=True, errors="replace")
    require(done.returncode == 0, f"the client ended with {done.returncode}", done.stderr)
    context.figures.update(json.loads(done.stdout.splitlines()[-1]))
    records = context.figures["api_records"]
    require(records["kernels"] == records["joined"] > 0, f"API records do not join: {records}")
