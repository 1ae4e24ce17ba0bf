"""The checks of step time."""

from dataclasses import asdict, replace

from context import WINDOW_SECONDS, Context

from bench import report
from bench.audit import audit
from bench.bootstrap import median_of
from bench.plan import FULL, MINIMAL, PROFILER, STANDARD, TRANSFORMER, UNTRACED, Variant
from bench.rounds import experiment, scratch_path

# A real CUPTI costs both tools the same, which brings them closer than on the simulated GPU.
SYSTRACE = replace(STANDARD, target=0.7)
VARIANTS: list[Variant] = [UNTRACED, PROFILER, MINIMAL, SYSTRACE, FULL]
# The lasting slowdown that the whole confidence interval must exceed for a failure.
RESIDUE_ALLOWED = 0.02


def inflation(context: Context) -> None:
    """The benchmark: the step time that each level adds, beside torch.profiler."""
    with experiment(context.systrace, TRANSFORMER, VARIANTS) as bench:
        rounds = [bench.round(WINDOW_SECONDS / 4) for _ in context.rounds(20)]
    for variant in VARIANTS:
        context.figures[variant.name] = {
            "added": asdict(median_of(report.added(rounds, variant))),
            "untraced_ms": [samples[variant.name].untraced_ms for samples in rounds],
            "in_window_ms": [samples[variant.name].window.step_ms for samples in rounds],
        }
    ratio = report.ratio(rounds, SYSTRACE)
    context.figures.update(ratio=asdict(ratio), target=SYSTRACE.target)
    rows = [report.row(TRANSFORMER.name, rounds, variant) for variant in VARIANTS]
    context.figures["summary"] = "\n".join(report.table(rows))
    complaint = f"standard adds {ratio:.2f} of what torch.profiler adds, over {SYSTRACE.target}"
    context.judge(len(rounds), ratio.value <= SYSTRACE.target, complaint)


def after_detach(context: Context) -> None:
    """Step time returns to what it was. A job that is never traced cancels the machine's drift."""
    with experiment(context.systrace, TRANSFORMER, [SYSTRACE]) as bench:
        traced = bench.jobs[SYSTRACE.name]

        def relative_times() -> list[float]:
            return [bench.relative(WINDOW_SECONDS / 4)[SYSTRACE.name] for _ in context.rounds(15)]

        before = relative_times()
        with traced.training(), scratch_path("trace") as trace:
            context.systrace.attach(traced.pid, WINDOW_SECONDS, trace)
            audit(context.systrace, trace, TRANSFORMER.device)
        after = relative_times()
    residue = median_of(
        [later / earlier - 1 for earlier, later in zip(before, after, strict=False)]
    )
    context.figures.update(added=asdict(residue), before=before, after=after)
    context.figures["summary"] = summary = f"step time after detach: {residue:+.1%}"
    context.judge(min(len(before), len(after)), residue.low <= RESIDUE_ALLOWED, summary)
