//! Follows the nodes of CUDA graphs, from the call that made each to the work that replays it.
//!
//! CUPTI calls us on the thread that adds a node, and again for each copy of it. An executable graph
//! consists of copies, whose ids the records of its work bear. Work is tied to a call only through
//! such a chain, and never by its order or its name.

use std::ffi::c_void;
use std::mem;
use std::sync::{Mutex, PoisonError};

use cudarc::cupti::sys::{
    CUpti_CallbackDomain as Domain, CUpti_CallbackIdResource as Resource, CUpti_GraphData,
    CUpti_ResourceData,
};
use rustc_hash::FxHashMap;
use tracer_common::sidecar::record::Captured;

use super::api::{Api, Subscriber};
use crate::process;
use crate::sink::tid;

const RESOURCE: Domain = Domain::CUPTI_CB_DOMAIN_RESOURCE;
const DRIVER: Domain = Domain::CUPTI_CB_DOMAIN_DRIVER_API;
const CREATED: u32 = Resource::CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED as u32;
const CLONED: u32 = Resource::CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED as u32;

/// The driver's calls that give a node other work and leave it its id: `cuGraphExecUpdate`, and the
/// `SetParams` of kernels, copies, memsets and child graphs. The runtime's calls lead to these.
const CHANGES: [u32; 8] = [508, 520, 521, 538, 561, 562, 563, 586];
/// Their versions from CUDA 12, which an older CUPTI refuses.
const NEWER_CHANGES: [u32; 5] = [691, 692, 696, 713, 714];

/// The table starts afresh at this size, which takes 26 MB.
const MAX_NODES: usize = 900_000;

/// Each has the serial of a [`Captured`], or zero.
#[derive(Clone, Copy)]
enum Node {
    Made(u64),
    Copied(u64),
}

/// The job's threads take this lock inside the driver, so it is never held across a call of CUPTI.
/// The table lasts only while CUPTI is on, since a change would go unseen afterwards.
static NODES: Mutex<Option<Nodes>> = Mutex::new(None);

fn with_nodes<T>(work: impl FnOnce(&mut Nodes) -> T) -> Option<T> {
    let mut nodes = NODES.lock().unwrap_or_else(PoisonError::into_inner);
    nodes.as_mut().map(work)
}

/// For the work of the node `id`: the serial of the [`Captured`] that it goes back to, or zero.
pub fn captured(id: u64) -> u64 {
    match id {
        0 => 0,
        _ => with_nodes(|nodes| nodes.captured(id)).unwrap_or(0),
    }
}

/// The nodes that have been made since the last call. They must be sent before their work is.
pub fn take_new() -> Vec<Captured> {
    with_nodes(|nodes| mem::take(&mut nodes.new)).unwrap_or_default()
}

#[derive(Default)]
struct Nodes {
    by_id: FxHashMap<u64, Node>,
    new: Vec<Captured>,
    last_serial: u64,
}

impl Nodes {
    fn captured(&self, id: u64) -> u64 {
        match self.by_id.get(&id) {
            Some(&Node::Copied(serial)) => serial,
            _ => 0,
        }
    }

    /// A copy is reported as made too, which must not hide where it came from.
    fn made(&mut self, id: u64, time_ns: i64) {
        self.make_room();
        self.last_serial += 1;
        self.by_id.entry(id).or_insert(Node::Made(self.last_serial));
        self.new.push(Captured {
            serial: self.last_serial,
            time_ns,
            tid: tid().into(),
        });
    }

    fn copied(&mut self, id: u64, original: Option<u64>) {
        self.make_room();
        let original = original.and_then(|it| self.by_id.get(&it));
        let serial = original.map_or(0, |&(Node::Made(it) | Node::Copied(it))| it);
        self.by_id.insert(id, Node::Copied(serial));
    }

    fn make_room(&mut self) {
        if self.by_id.len() >= MAX_NODES {
            self.forget();
        }
    }

    fn forget(&mut self) {
        (self.by_id, self.new) = Default::default();
    }
}

/// Nodes are followed only if their changes can be.
pub fn watch(api: &Api, subscriber: Subscriber, on: bool) {
    let switch = |domain, id| api.watch(subscriber, domain, id, on);
    let sees_changes = CHANGES.map(|id| switch(DRIVER, id)) == [true; CHANGES.len()];
    for id in NEWER_CHANGES {
        switch(DRIVER, id);
    }
    if sees_changes || !on {
        switch(RESOURCE, CLONED);
        switch(RESOURCE, CREATED);
    }
    *NODES.lock().unwrap_or_else(PoisonError::into_inner) = on.then(|| Nodes {
        // Above those of any earlier table, also from before an `exec`.
        last_serial: process::read_clock(libc::CLOCK_MONOTONIC),
        ..Nodes::default()
    });
}

/// # Safety
/// The arguments must be those of the subscriber's running callback.
pub unsafe fn on_event(domain: u32, id: u32, data: *const c_void) {
    if domain == DRIVER as u32 && (CHANGES.contains(&id) || NEWER_CHANGES.contains(&id)) {
        with_nodes(Nodes::forget);
    } else if domain == RESOURCE as u32 && matches!(id, CREATED | CLONED) {
        // SAFETY: these events come with a `CUpti_ResourceData`.
        unsafe { on_node(id, data.cast()) };
    }
}

unsafe fn on_node(event: u32, data: *const CUpti_ResourceData) -> Option<()> {
    let (api, time_ns) = (Api::loaded()?, process::now_ns());
    // SAFETY: the descriptor is a `CUpti_GraphData`, of which every release has these fields.
    let (id, original) = unsafe {
        let graph = (*data).resourceDescriptor.cast::<CUpti_GraphData>();
        if graph.is_null() {
            return None;
        }
        let original = (event == CLONED).then(|| api.node_id((*graph).originalNode.cast()));
        (api.node_id((*graph).node.cast())?, original)
    };
    with_nodes(|nodes| match original {
        Some(original) => nodes.copied(id, original),
        None => nodes.made(id, time_ns),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_goes_back_to_the_first_of_a_chain_of_copies() {
        let mut nodes = Nodes::default();
        nodes.made(1, 0);
        nodes.made(2, 0);
        nodes.copied(2, Some(1));
        nodes.copied(3, Some(2));
        nodes.made(3, 0);
        assert_eq!(
            [2, 3].map(|id| nodes.captured(id)),
            [nodes.new[0].serial; 2]
        );
        nodes.forget();
        assert_eq!(nodes.captured(3), 0);
    }

    #[test]
    fn a_node_that_instantiation_makes_is_not_put_down_to_that_call() {
        let mut nodes = Nodes::default();
        nodes.made(1, 0);
        nodes.made(2, 0);
        nodes.copied(2, Some(99));
        assert_eq!([1, 2].map(|id| nodes.captured(id)), [0; 2]);
    }
}
