//! Leads from an autograd node, by its sequence number, to the operator and the site that made it.

use tracer_store::event::Tid;
use tracer_store::rows::Serial;
use tracer_store::sites::{Provenance, SiteId};

/// Far more nodes than one forward pass makes.
const NODES: usize = 1 << 17;
/// That of every node which adds to a parameter's gradient.
pub const ACCUMULATION: u64 = u64::MAX;

#[derive(Clone, Copy)]
struct Node {
    sequence: u64,
    op: Option<Serial>,
    site: Option<SiteId>,
    /// The thread that made it, until it has been evaluated.
    maker: Option<Tid>,
}

#[derive(Clone, Default)]
pub struct Lineage {
    /// By the low bits of the sequence number.
    nodes: Vec<Option<Node>>,
    latest: Provenance,
}

impl Lineage {
    pub fn made(&mut self, tid: Tid, sequence: u64, op: Option<Serial>, site: Option<SiteId>) {
        self.nodes.resize(NODES, None);
        let slot = &mut self.nodes[sequence as usize % NODES];
        let maker = Some(tid);
        // Each thread counts by itself, so two can have a number at once. It then leads nowhere.
        let is_shared = slot.is_some_and(|it| {
            it.sequence == sequence && it.maker.is_some_and(|it| it != tid) && it.site != site
        });
        *slot = Some(Node {
            sequence,
            op: op.filter(|_| !is_shared),
            site: site.filter(|_| !is_shared),
            maker,
        });
    }

    pub fn evaluated(&mut self, sequence: u64) -> Provenance {
        // The engine runs those right after the node that gave the gradient.
        if sequence != ACCUMULATION {
            let slot = self.nodes.get_mut(sequence as usize % NODES);
            let node = slot
                .and_then(Option::as_mut)
                .filter(|it| it.sequence == sequence);
            (self.latest.forward, self.latest.site) = node.map_or((None, None), |it| {
                it.maker = None;
                (it.op, it.site)
            });
        }
        self.latest.is_backward = true;
        self.latest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_leads_to_its_maker_unless_its_number_is_in_doubt() {
        let site = |number: u32| number.try_into().ok().map(SiteId);
        let mut lineage = Lineage::default();
        assert_eq!(lineage.evaluated(7).site, None);
        lineage.made(Tid(1), 7, Serial::new(3), site(1));
        assert_eq!(lineage.evaluated(7 + NODES as u64).site, None);
        assert_eq!(lineage.evaluated(7).forward, Serial::new(3));
        assert_eq!(lineage.evaluated(ACCUMULATION).site, site(1));
        lineage.made(Tid(2), 7, None, site(2));
        assert_eq!(lineage.evaluated(7).site, site(2));
        lineage.made(Tid(1), 8, None, site(1));
        lineage.made(Tid(2), 8, None, site(2));
        assert_eq!(lineage.evaluated(8).site, None);
    }
}
