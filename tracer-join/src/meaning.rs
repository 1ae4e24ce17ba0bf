//! What the names of spans and kernels tell.

use tracer_store::collectives::{Backend, Operation};
use tracer_store::event::{BACKWARD, CallClass, Execution, NameId, SpanKind};
use tracer_store::names::Names;
use tracer_store::rows::Origin;

use crate::communication;
use crate::demangle::demangle;
use crate::programs::STEP_PREFIX;
use crate::steps::names_python_span;

/// The part that a span plays in a training loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Optimizer,
    ZeroGrad,
    ScalerUpdate,
    Backward,
    DataLoader,
    /// A framework's call of its training function.
    Function,
    /// The range or the Python function that the user says is a step, or starts one.
    Named,
    /// The operator that the user says starts a step.
    NamedOp,
}

/// What an operator or a CUDA call is for, as far as that tells a step from a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// It is work that only a model does.
    Computes,
    /// It starts a kernel, which may do anything.
    Launches,
    /// It looks up a model's input.
    Embeds,
    /// It may sum up some steps for a log, or be the last of a model.
    Reports,
    /// It hands a number to Python.
    Reads,
    Synchronizes,
    Other,
}

impl Purpose {
    pub fn of_call(class: CallClass) -> Self {
        match class {
            CallClass::Launch => Self::Launches,
            CallClass::GraphLaunch => Self::Computes,
            CallClass::Sync => Self::Synchronizes,
            _ => Self::Other,
        }
    }

    fn of_operator(name: &str) -> Self {
        const MODELS: &str = "mm matmul linear conv attention einsum lstm gru rnn transformer";
        const REPORTS: &str = "mean sum max min argmax std norm linalg_vector_norm stack cat eq \
            div mul to _to_copy copy_ clone detach select";
        match name.strip_prefix("aten::") {
            None if name.contains("c10d") => Self::Other,
            None => Self::Computes,
            Some("embedding") => Self::Embeds,
            Some("item" | "_local_scalar_dense" | "is_nonzero") => Self::Reads,
            Some(name) if REPORTS.split(' ').any(|it| it == name) => Self::Reports,
            Some(name) if MODELS.split(' ').any(|it| name.contains(it)) => Self::Computes,
            Some(_) => Self::Other,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Plain,
    Collective,
    Phase(Phase),
}

/// Works out each name's meaning once.
#[derive(Clone, Default)]
pub struct Meanings {
    /// A role, and the kind of span that has it.
    spans: Vec<Option<(SpanKind, Role)>>,
    purposes: Vec<Option<Purpose>>,
    kernels: Vec<Option<(NameId, Origin)>>,
    collectives: Vec<Option<Option<(Backend, Operation)>>>,
    collective_kernels: Vec<Option<Option<(Backend, Operation)>>>,
    step_on: Option<String>,
}

impl Meanings {
    pub fn step_on(&mut self, name: &str) {
        self.step_on = Some(name.to_owned());
        self.spans.clear();
    }

    pub fn has_step_on(&self) -> bool {
        self.step_on.is_some()
    }

    pub fn role(&mut self, kind: SpanKind, name: NameId, names: &Names) -> Role {
        let is_named = |text: &str| {
            (self.step_on.as_deref()).is_some_and(|it| it == text || names_python_span(it, text))
        };
        let (owner, role) = cached(&mut self.spans, name, || match names.get(name) {
            text if is_named(text) => (kind, Role::Phase(Phase::Named)),
            text => span_role(text),
        });
        match role {
            Role::Phase(Phase::Named) if kind == SpanKind::Op => Role::Phase(Phase::NamedOp),
            _ if owner == kind || role == Role::Phase(Phase::Named) => role,
            _ => Role::Plain,
        }
    }

    #[inline]
    pub fn purpose(&mut self, operator: NameId, names: &Names) -> Purpose {
        cached(&mut self.purposes, operator, || {
            Purpose::of_operator(names.get(operator))
        })
    }

    /// The collective that a span with this name is.
    #[inline]
    pub fn collective(&mut self, name: NameId, names: &Names) -> Option<(Backend, Operation)> {
        cached(&mut self.collectives, name, || {
            Backend::of_span(names.get(name))
        })
    }

    /// The same for a kernel.
    pub fn collective_kernel(
        &mut self,
        name: NameId,
        names: &Names,
    ) -> Option<(Backend, Operation)> {
        cached(&mut self.collective_kernels, name, || {
            communication::collective_of(names.get(name))
        })
    }

    /// A kernel's demangled name, and its origin as far as the name gives it away.
    pub fn kernel(&mut self, name: NameId, names: &mut Names) -> (NameId, Origin) {
        cached(&mut self.kernels, name, || {
            let demangled = demangle(names.get(name)).and_then(|text| names.try_intern(&text));
            let name = demangled.unwrap_or(name);
            (name, kernel_origin(names.get(name)))
        })
    }
}

fn cached<T: Copy>(cache: &mut Vec<Option<T>>, name: NameId, compute: impl FnOnce() -> T) -> T {
    let index = name.0 as usize;
    if index >= cache.len() {
        cache.resize(index + 1, None);
    }
    *cache[index].get_or_insert_with(compute)
}

fn span_role(name: &str) -> (SpanKind, Role) {
    let annotation = |phase| (SpanKind::Annotation, Role::Phase(phase));
    match (name.split_once('#'), name.split_once("::")) {
        (Some(("Optimizer.step", _)), _) => annotation(Phase::Optimizer),
        (Some(("Optimizer.zero_grad", _)), _) => annotation(Phase::ZeroGrad),
        (Some(("enumerate(DataLoader)", _)), _) => annotation(Phase::DataLoader),
        _ if name.starts_with(STEP_PREFIX) => annotation(Phase::Function),
        (_, Some(("aten", "_amp_update_scale_"))) => {
            (SpanKind::Op, Role::Phase(Phase::ScalerUpdate))
        }
        (_, Some((namespace, _))) if namespace.contains("c10d") => (SpanKind::Op, Role::Collective),
        _ if name == BACKWARD => (SpanKind::Autograd, Role::Phase(Phase::Backward)),
        _ => (SpanKind::Op, Role::Plain),
    }
}

/// The origin that a call gives its work, by what encloses it.
pub fn call_origin(class: CallClass, in_collective: bool, in_op: bool) -> Origin {
    if class == CallClass::GraphLaunch {
        Origin::Graph
    } else if in_collective {
        Origin::Collective
    } else if in_op {
        Origin::Op
    } else {
        Origin::None
    }
}

pub fn graph_origin(execution: &Execution) -> Origin {
    if execution.graph_id == 0 {
        Origin::None
    } else {
        Origin::Graph
    }
}

fn kernel_origin(name: &str) -> Origin {
    if communication::backend_of(name).is_some() {
        Origin::Collective
    } else if name.starts_with("triton_") {
        Origin::Compiled
    } else {
        Origin::None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kernel(raw: &str) -> (String, Origin) {
        let mut names = Names::default();
        let (name, origin) = Meanings::default().kernel(names.intern(raw), &mut names);
        (names.get(name).to_owned(), origin)
    }

    #[test]
    fn kernel_names_are_demangled_and_classified() {
        for (raw, name, origin) in [
            (
                "_ZN2at6native4fillILi4EEEvPf",
                "void at::native::fill<4>(float*)",
                Origin::None,
            ),
            (
                "_Z13ncclDevKernelPv",
                "ncclDevKernel(void*)",
                Origin::Collective,
            ),
            (
                "triton_poi_fused_add_0",
                "triton_poi_fused_add_0",
                Origin::Compiled,
            ),
            ("f", "f", Origin::None),
            ("_Z99broken", "_Z99broken", Origin::None),
        ] {
            assert_eq!(kernel(raw), (name.to_owned(), origin));
        }
    }

    #[test]
    fn a_name_that_nests_or_expands_without_limit_stays_mangled() {
        let deep = format!("_Z1f{}i", "P".repeat(10_000));
        // Each parameter is a pair of the one before it.
        let doubling: String = ('0'..='9')
            .chain('A'..='Z')
            .map(|n| format!("S_IS{n}_S{n}_E"))
            .collect();
        for raw in [deep, format!("_Z1f1AIiiE{doubling}")] {
            assert_eq!(kernel(&raw).0, raw);
        }
    }

    #[test]
    fn a_users_range_named_backward_is_not_a_backward_pass() {
        let (mut names, mut meanings) = (Names::default(), Meanings::default());
        let name = names.intern(BACKWARD);
        assert_eq!(
            meanings.role(SpanKind::Annotation, name, &names),
            Role::Plain
        );
        assert_eq!(
            meanings.role(SpanKind::Autograd, name, &names),
            Role::Phase(Phase::Backward)
        );
    }
}
