//! Sums ops and device work by name and batch, in one pass in order of time.
//!
//! Tools wrap the same operator in different spans, so time has to climb from any span to the
//! operator around it. In SQL that would be a recursive join over all ops.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::Result;
use arrow::array::Int64Array;
use rustc_hash::{FxHashMap, FxHashSet};
use tracer_query::kernel_kinds::copy_type;
use tracer_query::parts::{self, Columns, Decode, InStartOrder, Snapshot, Text, known};
use tracer_query::passes::step_parts::BYSTANDER;
use tracer_store::Table;

use super::noise::Batches;
use super::steps::{Quantity, StepBatches, Steps};

/// How many spans are remembered after their end, for work that the device runs later, and how
/// many pieces of work may wait for a span that seems to start after them.
const REMEMBERED: usize = 200_000;
pub(super) const NO_OPERATOR: &str = "(no operator)";

/// Which spans of kind `op` have a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operators {
    All,
    /// Those that every tool and level records.
    Working,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Tally {
    pub(super) ns: Batches,
    pub(super) calls: f64,
    /// Whether it has had time in a step that counts.
    is_seen: bool,
}

impl Tally {
    fn add(&mut self, batch: usize, ns: i64) {
        self.add_time(batch, ns as f64);
        self.calls += 1.0;
    }

    pub(super) fn add_time(&mut self, batch: usize, ns: f64) {
        self.ns[batch] += ns;
        self.is_seen = true;
    }

    pub(super) fn absorb(&mut self, other: &Self, share: f64) {
        (self.ns.iter_mut().zip(other.ns)).for_each(|(ns, more)| *ns += share * more);
        self.calls += share * other.calls;
        self.is_seen |= other.is_seen;
    }
}

/// Tallies, each made when its name first comes up.
#[derive(Debug, Default)]
pub(super) struct ByName {
    indices: FxHashMap<String, u32>,
    tallies: Vec<Tally>,
}

impl ByName {
    fn index(&mut self, name: &str) -> u32 {
        self.indices.get(name).copied().unwrap_or_else(|| {
            let index = self.tallies.len() as u32;
            self.tallies.push(Tally::default());
            self.indices.insert(name.to_owned(), index);
            index
        })
    }

    pub(super) fn entry(&mut self, name: &str) -> &mut Tally {
        let index = self.index(name);
        &mut self.tallies[index as usize]
    }

    /// Those that came up in a step that counts.
    pub(super) fn seen(&self) -> BTreeMap<&str, &Tally> {
        let all = self.indices.iter();
        let all = all.map(|(name, &index)| (name.as_str(), &self.tallies[index as usize]));
        all.filter(|(_, tally)| tally.is_seen).collect()
    }
}

#[derive(Debug, Default)]
pub(super) struct Totals {
    /// Self time.
    pub(super) ops_on_host: ByName,
    pub(super) ops_on_device: ByName,
    pub(super) kernels: ByName,
    /// The names in `kernels` that stand for copies, each with its category.
    pub(super) copies: BTreeMap<String, &'static str>,
    /// The union of the work, on the mean device of a rank.
    pub(super) busy: Tally,
    /// For each rank, from its first row's start to its last row's end.
    pub(super) extents: BTreeMap<i32, i64>,
    /// Work whose op was not found.
    pub(super) orphans: usize,
}

impl Totals {
    /// Without `steps`, everything counts.
    pub(super) fn of(
        trace: &Snapshot,
        steps: Option<&Steps>,
        operators: Operators,
    ) -> Result<Self> {
        let mut totals = Self::default();
        let tables = [Table::Ops, Table::Kernels, Table::Copies];
        for (rank, groups) in parts::by_rank(parts::row_groups(trace, &tables, "start_ns")?) {
            let places = steps.map(|steps| steps.places(rank));
            let mut sweep = Sweep {
                no_operator: totals.ops_on_device.index(NO_OPERATOR),
                totals: &mut totals,
                operators,
                spans: FxHashMap::default(),
                spans_seen: 0,
                waiting: FxHashMap::default(),
                waiting_count: 0,
                busy_until: BTreeMap::new(),
                busy_by_device: BTreeMap::new(),
                busy: Tally::default(),
            };
            let (mut first, mut last) = (i64::MAX, i64::MIN);
            let mut ordered = InStartOrder::<Rows>::new(groups);
            while let Some((rows, row)) = ordered.next_row()? {
                let place = places.as_ref().map_or(StepBatches::WHOLE, |places| {
                    let found = known(&rows.steps, row).and_then(|step| places.get(&step));
                    found.copied().unwrap_or_default()
                });
                (first, last) = (first.min(rows.starts.value(row)), last.max(rows.end(row)));
                match rows.table {
                    Table::Ops => sweep.span(rows, row, place),
                    _ => sweep.work(rows, row, place),
                }
            }
            sweep.finish();
            totals.extents.insert(rank, last.saturating_sub(first));
        }
        Ok(totals)
    }
}

struct Rows {
    table: Table,
    ids: Int64Array,
    /// A span's parent, or the op of a piece of work.
    links: Int64Array,
    steps: Int64Array,
    devices: Int64Array,
    starts: Int64Array,
    durations: Int64Array,
    kinds: Text,
    names: Text,
    origins: Text,
}

impl Decode for Rows {
    const COLUMNS: &[&str] = &[
        "id",
        "parent_id",
        "op_id",
        "step",
        "device",
        "start_ns",
        "dur_ns",
        "kind",
        "name",
        "origin",
    ];

    fn decode(columns: &Columns) -> Self {
        let is_span = columns.table == Table::Ops;
        Self {
            table: columns.table,
            ids: columns.integers("id"),
            links: columns.integers(if is_span { "parent_id" } else { "op_id" }),
            steps: columns.integers("step"),
            devices: columns.integers("device"),
            starts: columns.integers("start_ns"),
            durations: columns.integers("dur_ns"),
            kinds: columns.text("kind"),
            names: columns.text("name"),
            origins: columns.text("origin"),
        }
    }
}

impl Rows {
    fn end(&self, row: usize) -> i64 {
        let duration = known(&self.durations, row).unwrap_or(0);
        self.starts.value(row).saturating_add(duration)
    }
}

/// What a span hands down to all that happens inside it.
#[derive(Clone, Copy)]
struct Span {
    /// The name and batch of the self time that an operator inside takes away from.
    host: Option<(u32, u8)>,
    /// The name that work launched inside goes to.
    device: u32,
    /// The id of the operator that has that name, and for that one, whether its call is counted.
    owner: Option<i64>,
    is_counted: bool,
    end_ns: i64,
    serial: usize,
}

/// The pass over one rank.
struct Sweep<'a> {
    totals: &'a mut Totals,
    operators: Operators,
    no_operator: u32,
    spans: FxHashMap<i64, Span>,
    spans_seen: usize,
    /// Batches and durations by op id. A device's clock can put work before its op.
    waiting: FxHashMap<i64, Vec<(usize, i64)>>,
    waiting_count: usize,
    busy_until: BTreeMap<i64, i64>,
    busy_by_device: BTreeMap<i64, i64>,
    busy: Tally,
}

impl Sweep<'_> {
    fn span(&mut self, rows: &Rows, row: usize, place: StepBatches) {
        let parent = known(&rows.links, row).and_then(|id| self.spans.get(&id));
        let mut span = Span {
            host: parent.and_then(|parent| parent.host),
            device: parent.map_or(self.no_operator, |parent| parent.device),
            owner: parent.and_then(|parent| parent.owner),
            is_counted: false,
            end_ns: rows.end(row),
            serial: self.spans_seen,
        };
        let (name, all) = (rows.names.get(row), self.operators == Operators::All);
        if rows.kinds.get(row) == "op" && (all || is_dispatched(name)) {
            // What is a mere wrapper on one device may launch the work itself on another.
            span.device = self.totals.ops_on_device.index(name);
            span.owner = Some(rows.ids.value(row));
            if all || !SKIPPED.contains(name) {
                let (ops, duration) = (&mut self.totals.ops_on_host, known(&rows.durations, row));
                if let (Some((outer, batch)), Some(ns)) = (span.host, duration) {
                    ops.tallies[outer as usize].ns[usize::from(batch)] -= ns as f64;
                }
                let own = place.batch(Quantity::Ops).map(|batch| {
                    let index = ops.index(name);
                    ops.tallies[index as usize].add(batch, duration.unwrap_or(0));
                    (index, batch as u8)
                });
                if duration.is_some() {
                    span.host = own;
                }
            }
        }

        let id = rows.ids.value(row);
        self.spans.insert(id, span);
        for (batch, ns) in self.waiting.remove(&id).into_iter().flatten() {
            self.waiting_count -= 1;
            self.launched(Some(span), batch, ns);
        }
        self.spans_seen += 1;
        if self.spans_seen.is_multiple_of(REMEMBERED) {
            let (now, oldest) = (rows.starts.value(row), self.spans_seen - REMEMBERED);
            (self.spans).retain(|_, span| span.serial >= oldest || span.end_ns >= now);
        }
    }

    fn work(&mut self, rows: &Rows, row: usize, place: StepBatches) {
        let (start, end, ns) = (
            rows.starts.value(row),
            rows.end(row),
            rows.durations.value(row),
        );
        let until = self
            .busy_until
            .entry(rows.devices.value(row))
            .or_insert(start);
        let added = end.saturating_sub(start.max(*until)).max(0);
        *until = end.max(*until);
        if let Some(batch) = place.batch(Quantity::Device) {
            self.busy.add(batch, added);
            *self
                .busy_by_device
                .entry(rows.devices.value(row))
                .or_default() += added;
            if rows.table == Table::Kernels {
                self.totals
                    .kernels
                    .entry(rows.names.get(row))
                    .add(batch, ns);
            } else {
                let (kind, origin) = (rows.kinds.get(row), rows.origins.get(row));
                let name = match origin {
                    "collective" => format!("collective copy: {kind}"),
                    _ => format!("copy: {kind}"),
                };
                self.totals.kernels.entry(&name).add(batch, ns);
                self.totals
                    .copies
                    .insert(name, copy_type(kind, origin).name());
            }
        }

        let Some(batch) = place.batch(Quantity::OpsAndDevice) else {
            return;
        };
        match known(&rows.links, row).map(|id| (id, self.spans.get(&id))) {
            None => self.launched(None, batch, ns),
            Some((_, Some(&span))) => self.launched(Some(span), batch, ns),
            Some((id, None)) => {
                self.waiting.entry(id).or_default().push((batch, ns));
                self.waiting_count += 1;
                if self.waiting_count >= REMEMBERED {
                    self.stop_waiting();
                }
            }
        }
    }

    fn launched(&mut self, by: Option<Span>, batch: usize, ns: i64) {
        let op = by.map_or(self.no_operator, |span| span.device);
        let tally = &mut self.totals.ops_on_device.tallies[op as usize];
        tally.add_time(batch, ns as f64);
        if let Some(owner) = by.and_then(|span| self.spans.get_mut(&span.owner?)) {
            tally.calls += f64::from(!std::mem::replace(&mut owner.is_counted, true));
        }
    }

    fn stop_waiting(&mut self) {
        for (batch, ns) in std::mem::take(&mut self.waiting).into_values().flatten() {
            self.launched(None, batch, ns);
        }
        self.totals.orphans += std::mem::take(&mut self.waiting_count);
    }

    fn finish(mut self) {
        self.stop_waiting();
        let most = self.busy_by_device.values().copied().max().unwrap_or(0);
        let least = (BYSTANDER * most as f64) as i64;
        let used = self.busy_by_device.values().filter(|&&ns| ns >= least);
        let devices = used.count().max(1);
        self.totals.busy.absorb(&self.busy, 1.0 / devices as f64);
    }
}

static SKIPPED: LazyLock<FxHashSet<&str>> =
    LazyLock::new(|| tracer_common::operators::skipped().collect());

/// The dispatcher's operators are `namespace::name`. Autograd nodes and vendors' spans are not.
fn is_dispatched(name: &str) -> bool {
    let is_word = |it: &str| {
        it.bytes()
            .all(|c| c.is_ascii_alphanumeric() || b"_.".contains(&c))
    };
    (name.split_once("::")).is_some_and(|(space, name)| is_word(space) && is_word(name))
}
