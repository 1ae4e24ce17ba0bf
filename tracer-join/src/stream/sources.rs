//! Gives spans their sites: their own, their parent's, or that of the autograd node that they run in.

use tracer_store::event::{SpanKind, Tid};
use tracer_store::sites::{Provenance, SiteId};
use tracer_store::system::{Basis, Stay, SystemEvent, Thread};

use super::Join;

/// A node that spends less than this outside its operators only dispatches them.
const LEAST_STAY_NS: i64 = 100_000;
const MAX_NODES: usize = 64;

/// What the sidecar says of where a thread is. These come in order with its host events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SourceEvent<S = Whereabouts> {
    /// The span that has just opened was called there.
    Called(S),
    /// Without a site, it is made where its operator was called.
    NodeMade {
        sequence: u64,
        site: Option<S>,
    },
    NodeBegins {
        sequence: u64,
    },
    NodeEnds,
}

impl<S> SourceEvent<S> {
    /// `None` if it says nothing without a site that cannot be found.
    pub fn resolve(self, find: impl Fn(S) -> Option<Whereabouts>) -> Option<SourceEvent> {
        Some(match self {
            Self::Called(site) => SourceEvent::Called(find(site)?),
            Self::NodeMade { sequence, site } => SourceEvent::NodeMade {
                sequence,
                site: site.and_then(find),
            },
            Self::NodeBegins { sequence } => SourceEvent::NodeBegins { sequence },
            Self::NodeEnds => SourceEvent::NodeEnds,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Whereabouts {
    pub site: SiteId,
    pub has_layer: bool,
}

/// The nodes that a thread evaluates, outermost first. A checkpoint runs a pass within one.
#[derive(Clone, Default)]
pub struct Nodes {
    open: Vec<Provenance>,
    /// When the latest node or operator began or ended.
    since_ns: i64,
}

impl Nodes {
    /// That of a span which opens now, inside one that has `parent`.
    pub fn inherit(&self, parent: Option<(SpanKind, Provenance)>) -> Provenance {
        match (parent, self.open.last()) {
            (Some((SpanKind::Op, it)), node) if node.is_none() || it.is_backward => it,
            (_, node) => node.copied().unwrap_or_default(),
        }
    }

    /// Ends a stretch. It is a stay if it was spent in a node, and in no operator.
    #[inline]
    pub fn cut(&mut self, tid: Tid, time_ns: i64, is_in_op: bool) -> Option<SystemEvent> {
        let times = std::mem::replace(&mut self.since_ns, time_ns)..time_ns;
        let site = self.open.last()?.site?;
        (!is_in_op && times.end - times.start >= LEAST_STAY_NS).then_some(SystemEvent::Stay(Stay {
            thread: Thread { child: None, tid },
            site,
            basis: Basis::Backward,
            times,
        }))
    }
}

impl Join {
    pub fn source(&mut self, tid: Tid, time_ns: i64, event: SourceEvent) {
        let waiting = &mut self.waiting;
        let Some(thread) = waiting.threads.get(tid, time_ns) else {
            return;
        };
        let (spans, nodes) = (&mut thread.spans, &mut thread.nodes);
        if let SourceEvent::NodeBegins { .. } | SourceEvent::NodeEnds = event
            && let Some(stay) = nodes.cut(tid, time_ns, spans.is_in_op())
        {
            waiting.system.add(stay);
        }
        match event {
            SourceEvent::Called(called) => {
                // A backward function's Python says less than its node does. A layer that is
                // computed again speaks for itself.
                let is_own =
                    |it: Provenance| !it.is_backward || called.has_layer || it.site.is_none();
                if let Some(span) = spans.innermost().filter(|it| is_own(it.provenance)) {
                    span.provenance.site = Some(called.site);
                    waiting.host.ops.trace_to(span.serial, span.provenance);
                }
            }
            SourceEvent::NodeMade { sequence, site } => {
                let op = spans.innermost().filter(|it| it.kind == SpanKind::Op);
                let (serial, around) = op.map(|it| (it.serial, it.provenance.site)).unzip();
                let site = site.map(|it| it.site).or(around.flatten());
                self.lineage.made(tid, sequence, serial, site);
            }
            SourceEvent::NodeBegins { sequence } if nodes.open.len() < MAX_NODES => {
                nodes.open.push(self.lineage.evaluated(sequence));
            }
            SourceEvent::NodeBegins { .. } => {}
            SourceEvent::NodeEnds => drop(nodes.open.pop()),
        }
    }
}
