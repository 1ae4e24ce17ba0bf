"""The check that replayed kernels get their operators and layers, and never wrong ones."""

from dataclasses import replace
from typing import Any

from context import Context

from bench.audit import LOSSES
from bench.job import Job
from bench.plan import TRANSFORMER
from bench.rounds import scratch_path
from jobs.failure import require

STEPS = 60
NODES = "SELECT graph, name, op_name, layer, calls FROM graph_kernels ORDER BY graph, position"
EAGER = """
SELECT k.name, op_name, layer FROM kernels k JOIN kernel_sources s USING (id)
WHERE origin != 'graph' AND layer != '' ORDER BY correlation_id
"""
HEAD = """
SELECT (SELECT sum(forward_ns) FROM layers WHERE layer = 'head') AS layer_ns,
       (SELECT sum(total_ns) FROM graph_kernels WHERE layer = 'head') AS replayed_ns
"""
UPDATED = "SELECT name, op_name FROM kernels WHERE origin = 'graph'"


def causes(rows: list[dict[str, Any]]) -> list[tuple[str, str, str]]:
    return [(it["name"], it["op_name"], it["layer"]) for it in rows if it.get("layer")]


def graph_decode(context: Context) -> None:
    """A graph whose capture was seen has the ops and layers of an eager run, and no other has."""
    decode, updated = (replace(TRANSFORMER, model=f"decoders:{it}") for it in ("decode", "updated"))
    with Job(decode) as decoding, Job(updated) as updating:
        nodes, eager, [head] = answers(context, decoding, NODES, EAGER, HEAD)
        [changed] = answers(context, updating, UPDATED)
    unseen, seen = ([it for it in nodes if it["graph"] == graph] for graph in (0, 1))
    context.figures.update(head, unseen=unseen, seen=seen, updated=changed)

    require(seen and len(unseen) + len(seen) == len(nodes), "there are not two graphs")
    names = [[it["name"] for it in graph] for graph in (unseen, seen)]
    require(names[0] == names[1], "the two graphs have different kernels at some position")
    replays = sum({it["calls"] for it in unseen}) + sum({it["calls"] for it in seen})
    require(replays == STEPS, f"{STEPS} steps have {replays} replays")
    require(not any(it.get("op_name") for it in unseen), "a graph from before has operators")
    require(all(it.get("op_name") for it in seen), "a captured kernel has no operator")
    require(causes(seen) == causes(eager), f"the graph differs from the eager run: {eager}")
    require(head["layer_ns"] > head["replayed_ns"] > 0, f"`layers` lacks the replays: {head}")
    is_unknown = [it.get("op_name") for it in changed] == [None]
    require(is_unknown, f"an updated graph has {changed}")
    context.figures["summary"] = f"{len(seen)} kernels of the graph have their operators"


def answers(context: Context, job: Job, *queries: str) -> list[list[dict[str, Any]]]:
    with job.training(freely=False), scratch_path("trace") as trace:
        with context.systrace.attached(job.pid, trace):
            job.take_turn(STEPS)
        losses = context.systrace.sql(trace, LOSSES)
        require(not losses, f"the trace has losses: {losses}")
        return [context.systrace.sql(trace, query) for query in queries]
