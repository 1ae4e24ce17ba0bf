"""The checks that captures are whole."""

import json
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import host
import join
import tiers
from context import WINDOW_SECONDS, Context, job_of

from bench import report
from bench.audit import LEAST_ATTRIBUTED, LOSSES, audit, require_tier
from bench.job import Job
from bench.plan import EBPF, PROFILER, STANDARD, TRANSFORMER
from bench.rounds import scratch_path, traced_window
from jobs.failure import require
from jobs.process import Process

# Functions of launchers.py, each with an origin that some of its kernels must have.
LAUNCHERS = {"graph": "graph", "cudnn": "op", "nccl": "op", "triton": "compiled"}
RECORDED_STEPS = 20
CALLS = """
SELECT c.name AS call, k.origin, count(*) AS kernels
FROM kernels k JOIN steps USING (step) JOIN runtime_calls c ON c.id = k.call_id
GROUP BY c.name, k.origin
"""
SOURCED = """
SELECT (SELECT sum(dur_ns) FROM kernel_sources) * 1.0 / (SELECT sum(dur_ns) FROM kernels) AS share,
       (SELECT count(*) FROM layers WHERE forward_ns > 0 AND backward_ns > 0) AS layers
"""
DEATH = "SELECT exit_code, out_of_memory FROM processes WHERE exit_code IS NOT NULL"
GRAPH_IDS = """
SELECT 'calls' AS side, count(*) AS total, count(DISTINCT correlation_id) AS ids,
       min(correlation_id) AS least, max(correlation_id) AS most
FROM runtime_calls WHERE class = 'graph_launch'
UNION ALL
SELECT 'kernels', count(*), count(DISTINCT correlation_id), min(correlation_id), max(correlation_id)
FROM kernels WHERE graph_id IS NOT NULL
"""


def profile(job: Job) -> tuple[list[dict[str, Any]], int]:
    """torch.profiler's events, and the number of steps that they cover."""
    with scratch_path("profile.json") as file:
        run = job.train(WINDOW_SECONDS / 4, PROFILER.options, export=file)
        return json.loads(file.read_text(errors="replace"))["traceEvents"], len(run.steps)


def pytorch(context: Context) -> None:
    """The job trains on the GPU with no tracer at all."""
    with Job(TRANSFORMER) as alone:
        context.figures["step_ms"] = alone.train(WINDOW_SECONDS).step_ms()
        context.figures.update(alone.about, simulated=report.is_simulated(alone.about["device"]))


def late_attach(context: Context) -> None:
    """A running job gives a whole trace, goes on training, gives a second, and is found fit."""
    with Job(TRANSFORMER) as running:
        for name in ("first", "second"):
            with scratch_path("trace") as trace:
                window = traced_window(context.systrace, running, WINDOW_SECONDS, trace)
            context.figures[name] = asdict(window)
            running.train(WINDOW_SECONDS).step_ms()
        context.figures["doctor"] = findings = host.doctor(context.systrace.binary, running.pid)
        require(not host.obstacles(findings), f"doctor objects: {host.obstacles(findings)}")


def launch(context: Context) -> None:
    """`systrace -- COMMAND` gives a whole trace. It needs no ptrace."""
    with scratch_path("trace") as trace:
        context.figures["stderr"] = context.systrace.launch(TRANSFORMER, WINDOW_SECONDS, trace)
        # The first step also makes the optimizer's state.
        contents = audit(context.systrace, trace, TRANSFORMER.device, skip_steps=1)
    context.figures.update(asdict(contents))


def record(context: Context) -> None:
    """A job that calls `systrace.record` twice gets two whole traces, and trains on."""
    script = Path(__file__).with_name("recording_job.py")
    with scratch_path("first") as first, scratch_path("second") as second:
        with Process([*Job.python, script, RECORDED_STEPS, first, second]) as job:
            require(job.wait() == 0, "the job failed")
        context.figures["stderr"] = str(job.stderr)
        for trace in (first, second):
            contents = audit(context.systrace, trace, TRANSFORMER.device)
            context.figures[trace.name] = asdict(contents)
            require(contents.steps == RECORDED_STEPS, f"the trace has {contents.steps} steps")


def kernel_to_op(context: Context) -> None:
    """Each kernel of each step has the op that torch.profiler gives it."""
    with Job(TRANSFORMER) as traced, Job(TRANSFORMER) as profiled:
        reference = join.profiled_step(*profile(profiled))
        with traced.training(), scratch_path("trace") as trace:
            context.systrace.attach(traced.pid, WINDOW_SECONDS, trace)
            # Before the audit, since where an incomplete trace differs is the best clue to why.
            steps = join.traced_steps(context.systrace.sql(trace, join.KERNELS))
            context.figures.update(join.compare(steps, reference))
            audit(context.systrace, trace, TRANSFORMER.device)
    agreement = context.figures["agreement"]
    context.figures["summary"] = summary = f"{agreement:.2%} of kernels have the same op"
    require(agreement >= LEAST_ATTRIBUTED, f"only {summary}")


def layers(context: Context) -> None:
    """Kernels have their layers, also on autograd's thread, and a failed allocation is seen."""
    with job_of("outgrowing") as job, scratch_path("trace") as trace:
        job.wait_until_warm()
        job.ask("train", {"profiler": None, "export": None, "cupti": False, "freely": False})
        with context.systrace.start(job.pid, trace, (), False) as capture:
            capture.wait_until_recording()
            job.tell("turn", 1000)
            capture.finish()
        [found] = context.systrace.sql(trace, SOURCED)
        context.figures.update(found, death=context.systrace.sql(trace, DEATH))
    require(found["share"] >= 0.95, f"only {found['share']:.1%} of kernel time has a line")
    require(found["layers"] == 4, f"{found['layers']} layers of 4 have both passes")
    [death] = context.figures["death"]
    require(death.get("out_of_memory") == "device", f"the job's end is {death}")


def tiers_agree(context: Context) -> None:
    """Stubs and uprobes give the same ops, nesting and kernel links in every step."""
    steps = {}
    with Job(TRANSFORMER) as job, job.training():
        for variant in (STANDARD, EBPF):
            with scratch_path("trace") as trace:
                context.systrace.attach(job.pid, WINDOW_SECONDS, trace, variant.options)
                audit(context.systrace, trace, TRANSFORMER.device, variant=variant)
                ops, kernels = (context.systrace.sql(trace, it) for it in (tiers.OPS, join.KERNELS))
            steps[variant.name] = tiers.steps(ops, kernels)
    context.figures.update(tiers.compare(steps[STANDARD.name], steps[EBPF.name]))
    differing = context.figures["differing_steps"]
    require(not differing, f"{differing} steps differ: {context.figures['differences'][:3]}")


def libraries(pid: int) -> list[str]:
    """The job's copies of CUPTI and NCCL."""
    paths = {it.split()[-1] for it in Path(f"/proc/{pid}/maps").read_text().splitlines()}
    return sorted(it for it in paths if "libcupti" in it or "libnccl" in it)


def other_launchers(context: Context) -> None:
    """Graphs, Triton, cuDNN and NCCL give every kernel, in two captures and to a later profiler."""
    with ExitStack() as stack:
        jobs = {name: stack.enter_context(job_of(name)) for name in LAUNCHERS}
        for name, job in jobs.items():
            figures: dict[str, Any] = context.figures.setdefault(name, {})
            steps = []
            for _ in range(2):
                with job.training(), scratch_path("trace") as trace:
                    context.systrace.attach(job.pid, WINDOW_SECONDS, trace)
                    steps += join.traced_steps(context.systrace.sql(trace, join.KERNELS))
                    require_tier(context.systrace, trace, STANDARD.tier)
                    figures["calls"] = context.systrace.sql(trace, CALLS)
                    losses = context.systrace.sql(trace, LOSSES)
                require(not losses, f"{name}: the trace has losses: {losses}")
            origins = {it["origin"] for it in figures["calls"]}
            require(LAUNCHERS[name] in origins, f"{name}: the origins are only {origins}")
            figures["libraries"] = mapped = libraries(job.pid)
            copies = [it for it in mapped if "libcupti" in it and "/triton/" not in it]
            require(len(copies) == 1, f"{name}: the job has CUPTI as {copies}")
            reference = join.profiled_geometries(*profile(job))
            wrong = sum(Counter(it.geometry for it in step) != reference for step in steps)
            figures.update(steps=len(steps), kernels_per_step=reference.total())
            require(steps and not wrong, f"{name}: {wrong} of {len(steps)} steps differ")


def restarts(context: Context) -> None:
    """A job that replays graphs outlives a killed tracer, and many restarts of CUPTI."""
    stalls: dict[str, list[float]] = {"arriving": [], "leaving": []}
    context.figures["longest_step_ms"] = stalls
    with job_of("graph") as job:
        job.wait_until_warm()
        with job.training(), scratch_path("trace") as trace:
            context.systrace.attach_and_kill(job.pid, WINDOW_SECONDS / 5, trace)
        counts = set()
        for _ in context.rounds(15):
            with scratch_path("trace") as trace:
                with job.training() as run:
                    capture = context.systrace.attach(job.pid, WINDOW_SECONDS / 5, trace)
                require_tier(context.systrace, trace, STANDARD.tier)
                losses = context.systrace.sql(trace, LOSSES)
                steps = join.traced_steps(context.systrace.sql(trace, join.KERNELS))
                origins = {it["origin"] for it in context.systrace.sql(trace, CALLS)}
                # These show in what way an older CUPTI gets them wrong after a restart.
                context.figures["graph_ids"] = context.systrace.sql(trace, GRAPH_IDS)
            require(not losses, f"a trace has losses: {losses}", capture.stderr)
            require("graph" in origins, "a trace has no kernels of the graph", capture.stderr)
            context.figures["finalized"] = "stays attached" not in capture.stderr
            counts |= {len(step) for step in steps}
            stalls["arriving"].append(max(t for at, t in run.steps if at < capture.opened_ns) / 1e6)
            stalls["leaving"].append(max(run.durations(capture.opened_ns)) / 1e6)
    require(len(counts) == 1, f"steps differ in their number of kernels: {counts}")
