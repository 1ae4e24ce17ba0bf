//! The spans that are open on one thread, now and in the recent past.

use tracer_store::event::{NameId, SpanKind, SpanToken};
use tracer_store::rows::Serial;
use tracer_store::sites::Provenance;

use super::queue::Queue;
use crate::meaning::Role;

/// It leaves a serial 42 bits, which are four trillion spans.
const NAME_BITS: u32 = 20;
const _: () = assert!(tracer_store::names::MAX_NAMES <= 1 << NAME_BITS);

/// What a thread is inside of: its innermost span with its name, and two facts about all that are open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Context(u64);

impl Context {
    fn new(innermost: &Span, in_op: bool, in_collective: bool) -> Self {
        let span = innermost.serial.get() << NAME_BITS | u64::from(innermost.name.0);
        Self(span << 2 | u64::from(in_collective) << 1 | u64::from(in_op))
    }

    pub fn innermost(self) -> Option<Serial> {
        Serial::new(self.0 >> (NAME_BITS + 2))
    }

    pub fn name(self) -> Option<NameId> {
        let name = NameId((self.0 >> 2) as u32 & ((1 << NAME_BITS) - 1));
        self.innermost().map(|_| name)
    }

    pub fn in_op(self) -> bool {
        self.0 & 1 != 0
    }

    pub fn in_collective(self) -> bool {
        self.0 & 2 != 0
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub token: SpanToken,
    pub serial: Serial,
    pub kind: SpanKind,
    pub name: NameId,
    pub role: Role,
    pub has_flops: bool,
    pub provenance: Provenance,
}

#[derive(Clone, Default)]
pub struct Spans {
    /// Outermost first.
    open: Vec<Span>,
    open_ops: u32,
    open_collectives: u32,
    /// Each change of context and its time, for calls that only CUPTI reports, and so late.
    pub history: Queue<(i64, Context)>,
    /// What `history` lacks is before this.
    forgotten_ns: i64,
}

impl Spans {
    /// For a thread that may have had spans, now forgotten, up to `forgotten_ns`.
    pub fn new(forgotten_ns: i64) -> Self {
        Self {
            forgotten_ns,
            ..Self::default()
        }
    }

    pub fn depth(&self) -> usize {
        self.open.len()
    }

    pub fn is_in_op(&self) -> bool {
        self.open_ops > 0
    }

    pub fn innermost(&mut self) -> Option<&mut Span> {
        self.open.last_mut()
    }

    /// That of the innermost span, with its kind.
    pub fn provenance(&self) -> Option<(SpanKind, Provenance)> {
        self.open.last().map(|it| (it.kind, it.provenance))
    }

    /// How many spans enclose the open one that has `token`.
    pub fn find(&self, token: SpanToken) -> Option<usize> {
        self.open.iter().rposition(|span| span.token == token)
    }

    /// The span at `depth`, and those that enclose it.
    pub fn at_depth(&mut self, depth: usize) -> (&mut Span, &[Span]) {
        let (outer, rest) = self.open.split_at_mut(depth);
        (&mut rest[0], outer)
    }

    pub fn open(&mut self, span: Span, time_ns: i64) {
        self.open_ops += u32::from(span.kind == SpanKind::Op);
        self.open_collectives += u32::from(span.role == Role::Collective);
        self.open.push(span);
        // TensorFlow and JAX tell of a long span only after its end, and the history is in order.
        let time_ns = self.history.back().map_or(time_ns, |it| it.0.max(time_ns));
        self.history.push((time_ns, self.context()));
    }

    pub fn close(&mut self, depth: usize, time_ns: i64) -> Span {
        let span = self.open.remove(depth);
        self.open_ops -= u32::from(span.kind == SpanKind::Op);
        self.open_collectives -= u32::from(span.role == Role::Collective);
        if self.open.capacity() > 4 * self.open.len() + 32 {
            self.open.shrink_to_fit();
        }
        self.history.push((time_ns, self.context()));
        span
    }

    pub fn context(&self) -> Context {
        self.open.last().map_or_else(Context::default, |innermost| {
            Context::new(innermost, self.open_ops > 0, self.open_collectives > 0)
        })
    }

    /// The context at `time_ns`, unless it has been forgotten.
    pub fn context_at(&self, time_ns: i64) -> Option<Context> {
        match self.changes_until(time_ns).checked_sub(1) {
            Some(index) => Some(self.history[index].1),
            None => (time_ns > self.forgotten_ns).then(Context::default),
        }
    }

    pub fn forget_before(&mut self, time_ns: i64) {
        if self
            .history
            .get(1)
            .is_some_and(|&(second, _)| second <= time_ns)
        {
            let stale = self.changes_until(time_ns).saturating_sub(1);
            self.history.drain(..stale);
            self.forgotten_ns = time_ns;
        }
    }

    fn changes_until(&self, time_ns: i64) -> usize {
        self.history
            .partition_point(|&(changed, _)| changed <= time_ns)
    }
}
