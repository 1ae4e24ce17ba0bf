//! Turns an imported file's Python spans into sites, and into stays at those.

use rustc_hash::FxHashMap;
use tracer_store::event::{NameId, Tid};
use tracer_store::rows::{NamedSink, SystemRow};
use tracer_store::sites::{Layer, SiteId};
use tracer_store::system::{Basis, Stay, SystemEvent, Thread};

use crate::frames::{Choice, Frame, MODULE_SPAN, SiteBuilder};

const MAX_STACKS: usize = 1 << 19;
const MAX_DEPTH: usize = 1024;
/// The empty stack, which also stands for those that there is no room for.
const ROOT: u32 = 0;

/// A distinct stack.
#[derive(Clone, Copy)]
struct Stack {
    outer: u32,
    name: Option<NameId>,
    choice: Choice,
    has_layer: bool,
    /// The shortest stack that has the same line, layers and activity.
    anchor: u32,
    /// Once it has been asked for.
    site: Option<Option<SiteId>>,
}

/// The Python spans that one thread is in, each with its end.
#[derive(Default)]
pub struct OpenFrames {
    open: Vec<(i64, u32)>,
    /// Since when it has been at the innermost's anchor.
    since_ns: i64,
}

pub struct Stacks {
    all: Vec<Stack>,
    longer: FxHashMap<(u32, NameId), u32>,
}

impl Default for Stacks {
    fn default() -> Self {
        let root = Stack {
            outer: ROOT,
            name: None,
            choice: Choice::default(),
            has_layer: false,
            anchor: ROOT,
            site: Some(None),
        };
        Self {
            all: vec![root],
            longer: FxHashMap::default(),
        }
    }
}

impl OpenFrames {
    fn innermost(&self) -> u32 {
        self.open.last().map_or(ROOT, |it| it.1)
    }
}

impl Stacks {
    pub fn enter(
        &mut self,
        (tid, frames): (Tid, &mut OpenFrames),
        (start_ns, end_ns): (i64, i64),
        name: NameId,
        out: &mut impl NamedSink,
    ) {
        self.advance((tid, frames), start_ns, out);
        if frames.open.len() < MAX_DEPTH {
            let outer = frames.open.last().copied().unwrap_or((i64::MAX, ROOT));
            let stack = self.extend(outer.1, name, out);
            self.stay((tid, frames), (outer.1, stack), start_ns, out);
            frames.open.push((end_ns.min(outer.0), stack));
        }
    }

    /// Leaves the spans that have ended by a time.
    #[inline]
    pub fn advance(
        &mut self,
        (tid, frames): (Tid, &mut OpenFrames),
        time_ns: i64,
        out: &mut impl NamedSink,
    ) {
        while let Some((end_ns, left)) = frames.open.pop_if(|it| it.0 <= time_ns) {
            let outer = frames.innermost();
            self.stay((tid, frames), (left, outer), end_ns, out);
        }
    }

    /// Where a thread is, and whether that is in a layer.
    #[inline]
    pub fn site(
        &mut self,
        frames: &OpenFrames,
        out: &mut impl NamedSink,
    ) -> (Option<SiteId>, bool) {
        let stack = frames.innermost();
        (self.site_of(stack, out), self.all[stack as usize].has_layer)
    }

    fn stay(
        &mut self,
        (tid, frames): (Tid, &mut OpenFrames),
        (from, to): (u32, u32),
        time_ns: i64,
        out: &mut impl NamedSink,
    ) {
        let [from, to] = [from, to].map(|it| self.all[it as usize].anchor);
        if from == to {
            return;
        }
        let times = std::mem::replace(&mut frames.since_ns, time_ns)..time_ns;
        if let Some(site) = self.site_of(from, out).filter(|_| !times.is_empty()) {
            let event = SystemEvent::Stay(Stay {
                thread: Thread { child: None, tid },
                site,
                basis: Basis::Frames,
                times,
            });
            out.system(SystemRow { step: None, event });
        }
    }

    fn extend(&mut self, outer: u32, name: NameId, out: &mut impl NamedSink) -> u32 {
        let mut stack = self.all[outer as usize];
        if stack.choice.is_final() {
            return outer;
        }
        if let Some(&known) = self.longer.get(&(outer, name)) {
            return known;
        }
        if self.all.len() == MAX_STACKS {
            out.site_dropped();
            return ROOT;
        }
        let (text, index) = (out.names().get(name), self.all.len() as u32);
        let is_layer = text.starts_with(MODULE_SPAN);
        if is_layer {
            stack.choice.enter_layer();
        }
        if is_layer || stack.choice.offer(&Frame::of_span(text)) != (false, false) {
            stack.anchor = index;
        }
        self.all.push(Stack {
            outer,
            name: Some(name),
            has_layer: stack.has_layer || is_layer,
            site: None,
            ..stack
        });
        self.longer.insert((outer, name), index);
        index
    }

    #[inline]
    fn site_of(&mut self, stack: u32, out: &mut impl NamedSink) -> Option<SiteId> {
        if let Some(known) = self.all[stack as usize].site {
            return known;
        }
        let outwards = std::iter::successors(Some(&self.all[stack as usize]), |it| {
            Some(&self.all[it.outer as usize])
        });
        let names: Vec<_> = outwards.map_while(|it| it.name).collect();
        let (mut builder, mut model) = (SiteBuilder::default(), None::<String>);
        for name in names.into_iter().rev() {
            let text = out.names().get(name);
            if let Some(name) = text.strip_prefix(MODULE_SPAN) {
                builder.layer(Layer {
                    model: model.get_or_insert_with(|| name.into()).clone(),
                    name: name.into(),
                    class: name.rsplit_once('_').map_or(name, |it| it.0).into(),
                });
            }
            builder.frame(&Frame::of_span(text));
        }
        *self.all[stack as usize]
            .site
            .insert(out.site(builder.finish()))
    }
}
