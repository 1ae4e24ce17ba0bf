//! One rank's rows during a few consecutive steps, in memory.

use std::ops::Range;

use anyhow::Result;
use rustc_hash::FxHashMap;
use tracer_join::idle::{Host, ThreadId, call_blocks};
use tracer_store::Table;
use tracer_store::collectives::Backend;
use tracer_store::event::{CallClass, SpanKind};
use tracer_store::rows::Label;
use tracer_store::sites::Layer;

use super::job::{Member, length};
use crate::parts::{RowGroup, known};
use crate::passes::code::sites::{Site, Sites};
use crate::passes::host::copies_that_tell;
use crate::passes::idle::{self, Launches};
use crate::passes::intervals::Span;
use crate::passes::names::{Name, Names};
use crate::passes::rank::{Rank, labels, span};
use crate::primitives::kernel_kinds::{KernelType, copy_type, kernel_type};

/// A thread's state is stored in stretches of about a second.
const LONGEST_STATE_NS: i64 = 2_000_000_000;

pub(super) struct Op {
    pub id: i64,
    pub parent: Option<u32>,
    pub tid: i64,
    pub times: Span,
    pub kind: SpanKind,
    pub name: Name,
    pub shapes: Option<Name>,
    pub site: Option<u32>,
    pub is_backward: bool,
}

pub(super) struct Call {
    pub thread: ThreadId,
    pub times: Span,
    pub class: CallClass,
    pub name: Name,
    pub blocks: bool,
    pub op: Option<u32>,
}

/// A kernel, a copy, or a collective that runs on the host and so has no device.
pub(super) struct Work {
    pub times: Span,
    pub kind: KernelType,
    pub is_copy: bool,
    pub is_pageable: bool,
    pub device: Option<i64>,
    pub stream: Option<i64>,
    pub name: Name,
    pub step: Option<i64>,
    pub op: Option<u32>,
    /// A kernel has it even where the operator itself was not recorded.
    pub op_name: Option<Name>,
    pub call: Option<u32>,
    pub launched_ns: Option<i64>,
    /// Whether the trace has its launch, here or in an earlier step.
    pub is_linked: bool,
}

impl Work {
    pub fn is_collective(&self) -> bool {
        self.kind == KernelType::Communication
    }

    pub fn label(&self) -> &'static str {
        match self.is_copy {
            _ if self.is_collective() => "collective",
            true => "copy",
            false => "kernel",
        }
    }
}

pub(super) struct Slice<'a> {
    pub member: &'a Member,
    /// Places in the member's steps.
    pub steps: Range<usize>,
    /// Of those steps, on the host.
    pub times: Span,
    /// The thread of a request that runs beside others, which are then no part of its lane.
    pub only_tid: Option<i64>,
    pub names: Names,
    pub sites: Sites,
    pub host: Host,
    pub launches: Launches,
    /// Only the row groups that bear on these steps.
    pub rank: Rank,
    /// Each in order of start. The work includes what earlier steps had left unfinished.
    pub ops: Vec<Op>,
    pub calls: Vec<Call>,
    pub work: Vec<Work>,
}

/// The ids of a piece of work's call and operator.
type Links = [Option<i64>; 2];

impl<'a> Slice<'a> {
    /// `steps` is not empty.
    pub fn read(member: &'a Member, steps: Range<usize>) -> Result<Self> {
        let (first, last) = (&member.on_host[steps.start], &member.on_host[steps.end - 1]);
        let times = first.span.start..last.span.end.max(first.span.start);
        let end_ns = member.steps[steps.end - 1].span.end.max(times.end);
        let numbers = member.steps[steps.clone()].iter().map(|it| it.step);
        let highest = numbers.max().unwrap_or(last.step);
        let rank = only(&member.rank, |it| {
            let is_launched = *it.steps.start() <= highest && times.start <= *it.keys.end();
            match it.table {
                Table::Sites | Table::Steps | Table::Sources | Table::Processes => true,
                Table::Kernels | Table::Copies if is_launched => true,
                Table::Ops | Table::RuntimeCalls => starts_in(it, times.start..times.end),
                _ => starts_in(it, times.start - LONGEST_STATE_NS..end_ns),
            }
        });
        let (host, launches) = idle::read_host(&rank)?;
        let is_alone = steps.len() == 1 && member.is_crowded[steps.start];
        let mut slice = Self {
            only_tid: first.tid.filter(|_| is_alone),
            member,
            steps,
            names: Names::default(),
            sites: Sites::read(&rank)?,
            host,
            launches,
            times,
            rank,
            ops: Vec::new(),
            calls: Vec::new(),
            work: Vec::new(),
        };
        let mut work = slice.read_work(end_ns)?;
        work.extend(slice.read_exchanges()?);
        work.sort_by_key(|it| (it.0.times.start, it.0.times.end));

        let places = work
            .iter()
            .filter_map(|it| member.places.get(&it.0.step?).copied());
        let from_ns = member.on_host[places.fold(slice.steps.start, usize::min)]
            .span
            .start;
        let ops = slice.read_ops(from_ns..slice.times.end)?;
        let calls = slice.read_calls(&ops)?;
        let linked = work.into_iter().map(|(work, [call, op])| {
            let call = call.and_then(|id| calls.get(&id).copied());
            let called_ns = call.map(|it| slice.calls[it as usize].times.start);
            Work {
                op: op.and_then(|id| ops.get(&id).copied()),
                launched_ns: called_ns.or(work.launched_ns),
                call,
                ..work
            }
        });
        slice.work = linked.collect();
        Ok(slice)
    }

    /// Whether most of its work has no recorded launch, and so no tie to the host. What was launched
    /// before the recording is no sign of that.
    pub fn is_unlinked(&self) -> bool {
        let first = self
            .work
            .iter()
            .position(|it| it.device.is_some() && it.is_linked);
        let work = self.work[first.unwrap_or(0)..]
            .iter()
            .filter(|it| it.device.is_some());
        work.map(|it| length(&it.times) * if it.is_linked { -1 } else { 1 })
            .sum::<i64>()
            > 0
    }

    /// The span and those around it, innermost first.
    pub fn lineage(&self, op: Option<u32>) -> impl Iterator<Item = &Op> {
        let get = |op: Option<u32>| Some(&self.ops[op? as usize]);
        std::iter::successors(get(op), move |it| get(it.parent))
    }

    pub fn site(&self, op: Option<u32>) -> Option<&Site> {
        let site = self.lineage(op).find_map(|it| it.site)?;
        Some(self.sites.get(site))
    }

    /// The innermost layer, and the line.
    pub fn place(&self, op: Option<u32>) -> (Option<&Layer>, Option<&str>) {
        let site = self.site(op);
        let layer = site.and_then(|it| it.calls.last());
        (
            layer.map(|it| &self.sites.layers[it.0]),
            site.and_then(|it| it.line.as_deref()),
        )
    }

    fn read_work(&mut self, end_ns: i64) -> Result<Vec<(Work, Links)>> {
        #[rustfmt::skip]
        const NUMBERS: [&str; 8] = [
            "start_ns", "dur_ns", "device", "stream", "step", "call_id", "op_id", "pageable",
        ];
        const TEXTS: [&str; 4] = ["name", "kind", "origin", "op_name"];
        let mut all = Vec::new();
        for group in self.rank.work() {
            let it = group.read(&[&NUMBERS[..], &TEXTS].concat())?;
            let [
                starts,
                durations,
                devices,
                streams,
                steps,
                calls,
                ops,
                pageable,
            ] = NUMBERS.map(|name| it.integers(name));
            let [names, kinds, origins, op_names] = TEXTS.map(|name| it.text(name));
            let is_copy = group.table == Table::Copies;
            let names = if is_copy { &kinds } else { &names };
            let (name_of, op_name_of) = (self.names.numbers(names), self.names.numbers(&op_names));
            let type_of = name_of.iter().map(|&it| kernel_type(self.names.text(it)));
            let type_of: Vec<_> = type_of.collect();
            for row in 0..it.len() {
                let times = span(starts.value(row), durations.value(row).max(0));
                let step = known(&steps, row);
                let place = step.and_then(|it| self.member.places.get(&it));
                let place = place.filter(|_| self.only_tid.is_none());
                let is_later = place.map_or(times.start >= end_ns, |&it| it >= self.steps.end);
                if is_later || times.end <= self.times.start {
                    continue;
                }
                let work = Work {
                    times,
                    kind: match is_copy {
                        true => copy_type(kinds.get(row), origins.get(row)),
                        false => type_of[names.key(row)],
                    },
                    is_copy,
                    is_pageable: known(&pageable, row) == Some(1),
                    device: Some(devices.value(row)),
                    stream: known(&streams, row),
                    name: name_of[names.key(row)],
                    step,
                    op: None,
                    op_name: op_names.has(row).then(|| op_name_of[op_names.key(row)]),
                    call: None,
                    launched_ns: None,
                    is_linked: known(&calls, row).is_some(),
                };
                all.push((work, [known(&calls, row), known(&ops, row)]));
            }
        }
        Ok(all)
    }

    fn read_exchanges(&mut self) -> Result<Vec<(Work, Links)>> {
        const NUMBERS: [&str; 4] = ["start_ns", "dur_ns", "step", "called_ns"];
        let (mut all, wanted) = (Vec::new(), [&NUMBERS[..], &["name", "backend"]].concat());
        self.rank.scan(Table::Collectives, &wanted, |it| {
            let [starts, durations, steps, called] = NUMBERS.map(|name| it.integers(name));
            let (names, backends) = (it.text("name"), it.text("backend"));
            for row in (0..it.len()).filter(|&row| backends.get(row) == Backend::Gloo.text()) {
                let times = span(starts.value(row), known(&durations, row).unwrap_or(0));
                if times.is_empty() || !self.times.contains(&times.start) {
                    continue;
                }
                let work = Work {
                    launched_ns: known(&called, row).or(Some(times.start)),
                    times,
                    kind: KernelType::Communication,
                    is_copy: false,
                    is_pageable: false,
                    device: None,
                    stream: None,
                    name: self.names.number(names.get(row)),
                    step: known(&steps, row),
                    op: None,
                    op_name: None,
                    call: None,
                    is_linked: true,
                };
                all.push((work, [None; 2]));
            }
        })?;
        Ok(all)
    }

    /// Returns the place of each id.
    fn read_ops(&mut self, during: Span) -> Result<FxHashMap<i64, u32>> {
        #[rustfmt::skip]
        const NUMBERS: [&str; 7] = ["id", "parent_id", "tid", "start_ns", "dur_ns", "site_id", "in_backward"];
        const TEXTS: [&str; 3] = ["kind", "name", "input_shapes"];
        let (mut all, wanted) = (Vec::new(), [&NUMBERS[..], &TEXTS].concat());
        let rank = only(&self.member.rank, |it| starts_in(it, during.clone()));
        rank.scan(Table::Ops, &wanted, |it| {
            let [ids, parents, tids, starts, durations, sites, backward] =
                NUMBERS.map(|name| it.integers(name));
            let [kinds, names, shapes] = TEXTS.map(|name| it.text(name));
            let kind_of = labels(&kinds);
            for row in 0..it.len() {
                let times = span(starts.value(row), known(&durations, row).unwrap_or(0));
                if times.end < during.start || times.start >= during.end {
                    continue;
                }
                let op = Op {
                    id: ids.value(row),
                    parent: None,
                    tid: tids.value(row),
                    times,
                    kind: kind_of[kinds.key(row)].unwrap_or(SpanKind::Annotation),
                    name: self.names.number(names.get(row)),
                    shapes: (shapes.has(row)).then(|| self.names.number(shapes.get(row))),
                    site: self.sites.find(known(&sites, row)),
                    is_backward: known(&backward, row) == Some(1),
                };
                all.push((op, known(&parents, row)));
            }
        })?;
        all.sort_unstable_by_key(|(it, _)| (it.times.start, -it.times.end, it.id));
        let mut places = FxHashMap::default();
        for (op, parent) in all {
            let parent = parent.and_then(|id| places.get(&id).copied());
            places.insert(op.id, self.ops.len() as u32);
            self.ops.push(Op { parent, ..op });
        }
        Ok(places)
    }

    /// Returns the place of each id.
    fn read_calls(&mut self, ops: &FxHashMap<i64, u32>) -> Result<FxHashMap<i64, u32>> {
        const NUMBERS: [&str; 4] = ["id", "start_ns", "dur_ns", "op_id"];
        let (mut all, copies) = (Vec::new(), copies_that_tell(&self.rank)?);
        let wanted = [&NUMBERS[..], &["name", "class"]].concat();
        self.rank.scan(Table::RuntimeCalls, &wanted, |it| {
            let [ids, starts, durations, op_ids] = NUMBERS.map(|name| it.integers(name));
            let (names, classes) = (it.text("name"), it.text("class"));
            let (name_of, class_of) = (self.names.numbers(&names), labels(&classes));
            for row in (0..it.len()).filter(|&row| self.times.contains(&starts.value(row))) {
                let id = ids.value(row);
                let class = class_of[classes.key(row)].unwrap_or(CallClass::Other);
                let call = self.launches.get(id).map(|launch| Call {
                    thread: launch.thread,
                    times: span(
                        starts.value(row),
                        known(&durations, row).unwrap_or(0).max(0),
                    ),
                    class,
                    name: name_of[names.key(row)],
                    blocks: call_blocks(class, names.get(row), || copies.get(&id).copied()),
                    op: known(&op_ids, row).and_then(|id| ops.get(&id).copied()),
                });
                all.extend(call.map(|it| (id, it)));
            }
        })?;
        all.sort_unstable_by_key(|(id, it)| (it.times.start, *id));
        let ids: Vec<_>;
        (ids, self.calls) = all.into_iter().unzip();
        Ok(ids.into_iter().zip(0..).collect())
    }
}

fn only(rank: &Rank, keeps: impl Fn(&RowGroup) -> bool) -> Rank {
    Rank {
        rank: rank.rank,
        groups: Vec::from_iter(rank.groups.iter().filter(|it| keeps(it)).cloned()),
    }
}

fn starts_in(group: &RowGroup, times: Span) -> bool {
    *group.keys.start() < times.end && times.start <= *group.keys.end()
}
