//! The probes' hits. The kernel gives their times, and the job their order, registers and names.

use tracer_capture::probes::collectives::Collectives;
use tracer_capture::probes::frames::{Frames, Sink};
use tracer_capture::probes::plan::{Members, Part, Role, of_nccl};
use tracer_common::probe::{Action, Hit, Tag};
use tracer_store::collectives::Operation;
use tracer_store::event::{BACKWARD, CallClass, HostEvent, SpanKind};
use tracer_store::losses::Loss;
use tracer_store::names::Names;
use tracer_store::system::{Stall, StallCause, SystemEvent};

use super::{Bytes, Pipeline};

impl Sink for Pipeline {
    fn names(&mut self) -> &mut Names {
        &mut self.names
    }

    fn event(&mut self, event: HostEvent) {
        self.join.host(event, &self.names);
    }

    fn stall(&mut self, stall: Stall) {
        self.join.system(SystemEvent::Stall(stall));
    }

    fn lost(&mut self, _: Loss) {}
}

fn roles(names: &mut Names) -> Vec<Role<tracer_store::event::NameId>> {
    let (cause, detail, class) = (StallCause::Gc, None, CallClass::Launch);
    let mut roles = vec![Role::Other, Role::Stall { cause, detail }];
    for (kind, name) in [(SpanKind::Op, "aten::mm"), (SpanKind::Autograd, BACKWARD)] {
        let name = names.intern(name);
        roles.push(Role::Span { kind, name });
    }
    let name = names.intern("launch");
    roles.extend([false, true].map(|is_driver| Role::Call {
        class,
        is_driver,
        name,
    }));
    let gloo = Part::Gloo {
        operation: Operation::AllReduce,
        members: Members {
            rank_at: 0,
            size_at: 4,
        },
        address: 0,
    };
    let nccl = [
        "ncclGroupStart",
        "ncclGroupEnd",
        "ncclAllGather",
        "ncclReduce",
    ];
    let nccl = nccl.into_iter().flat_map(|it| of_nccl(it.as_bytes(), None));
    roles.extend(
        nccl.chain([gloo, Part::GlooBuffer, Part::GlooSlot])
            .map(Role::Collective),
    );
    roles
}

pub fn hits(bytes: &[u8]) -> usize {
    let (mut bytes, mut pipeline) = (Bytes(bytes), Pipeline::new());
    let (mut frames, mut collectives) = (Frames::default(), Collectives::default());
    let roles = roles(&mut pipeline.names);
    for &role in &roles {
        frames.add_function(role);
    }
    while !bytes.is_empty() {
        let function = usize::from(bytes.byte()) % roles.len();
        let action = Action::from_byte((bytes.byte() % 16).saturating_sub(3));
        let hit = Hit {
            time_ns: 0,
            address: bytes.word(),
            dropped: 0,
            tid: u32::from(bytes.byte() % 3),
            tag: Tag::new(action.unwrap_or(Action::Exit), function as u32),
        };
        let time_ns = pipeline.now_ns;
        let call = if let Role::Collective(part) = roles[function] {
            let arguments = [(); 7].map(|()| bytes.word());
            collectives.feed(part, &hit, time_ns, bytemuck::cast_slice(&arguments))
        } else {
            let length = usize::from(bytes.byte() % 32);
            frames.feed(&hit, time_ns, bytes.take(length), &mut pipeline);
            collectives.catch(&hit, time_ns)
        };
        call.into_iter().for_each(|it| pipeline.join.collective(it));
        pipeline.wait(bytes.byte());
    }
    pipeline.count_rows()
}
