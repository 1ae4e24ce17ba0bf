//! Picks a library's functions, and gives each its sites.

use std::fs::File;

use anyhow::Result;
use rustc_hash::FxHashSet;
use tracer_common::probe::Action;
use tracer_process::elf::{Elf, Extent};
use tracer_process::job::LibraryKind;
use tracer_store::collectives::Operation;
use tracer_store::event::{BACKWARD, SpanKind};
use tracer_store::system::StallCause;

use super::cleanup::Cleanups;
use super::collectives::{self, Gloo, Members, Part};
use super::sites::{Body, Keep};
use super::torch::Target;
use super::{Brief, Function, Plan, Role, Scope, Site, cuda, python, sites, torch};
use crate::probes::operators;

/// Far more than any probed function takes; it bounds the work on a damaged library.
const MAX_FUNCTION_BYTES: u64 = 256 << 10;

pub fn plan(file: &File, kind: LibraryKind, brief: &Brief) -> Result<Plan> {
    let mut planner = Planner {
        elf: Elf::open(file)?,
        cleanups: Cleanups::default(),
        scope: brief.scope,
        step_on: brief.step_on.as_deref(),
        functions: Vec::new(),
        failed: Default::default(),
        misnamed: 0,
        planned: FxHashSet::default(),
    };
    let (mut gaps, mut gaps_without_stubs) = (Vec::new(), Vec::new());
    match kind {
        LibraryKind::Python => planner.collections()?,
        LibraryKind::Torch => gaps_without_stubs = planner.torch()?,
        LibraryKind::TorchBindings => planner.bindings()?,
        LibraryKind::TorchCuda => planner.scalar_reads()?,
        LibraryKind::Nvtx => planner.nvtx()?,
        LibraryKind::CudaRuntime => planner.cuda(false)?,
        LibraryKind::CudaDriver => planner.cuda(true)?,
        LibraryKind::Nccl => gaps = planner.nccl()?,
        LibraryKind::TensorFlow | LibraryKind::Jax => {}
        LibraryKind::CxxRuntime => planner.catches()?,
    }
    for (failed, gaps) in planner
        .failed
        .iter()
        .zip([&mut gaps, &mut gaps_without_stubs])
    {
        gaps.extend(failed.first().map(|example| format!(
            "{} functions, such as {example}, have no safe place for a probe and are not recorded",
            failed.len()
        )));
    }
    if planner.misnamed > 0 {
        gaps_without_stubs.push(format!(
            "{} operators are named with their overload, as in aten::add_Tensor",
            planner.misnamed
        ));
    }
    let functions = planner.functions;
    Ok(Plan {
        functions,
        gaps,
        gaps_without_stubs,
    })
}

struct Planner<'a> {
    elf: Elf<'a>,
    cleanups: Cleanups,
    scope: Scope,
    step_on: Option<&'a str>,
    functions: Vec<Function>,
    /// Those without a stub, and those with one.
    failed: [Vec<String>; 2],
    /// How many operators' true names were not found.
    misnamed: usize,
    /// Function addresses, since one function may have several names.
    planned: FxHashSet<u64>,
}

impl Planner<'_> {
    fn torch_targets(&mut self) -> Result<Vec<(Target, Extent)>> {
        let mut targets = Vec::new();
        self.elf.for_each_function(|name, extent| {
            self.cleanups.add_function(name, extent.address);
            // A `.cold` or `.part` piece is not where a call starts.
            let is_piece = || [".cold", ".part"].map(|it| contains(name, it)) != [false; 2];
            let target = torch::recognise(name).filter(|_| !is_piece());
            targets.extend(target.map(|target| (target, extent)));
        })?;
        self.cleanups.add_imports(&self.elf)?;
        targets.sort_by_key(|(_, extent)| extent.address);
        Ok(targets)
    }

    fn bindings(&mut self) -> Result<()> {
        for (target, extent) in self.torch_targets()? {
            if let (Target::Boxed { enter }, Some(body)) = (target, self.body(extent)) {
                self.boxed(enter, &body);
            }
        }
        Ok(())
    }

    fn boxed(&mut self, enter: Action, body: &Body) {
        if self.scope == Scope::Everything {
            let sites = self.entry_and_exits(body, enter, Action::Exit);
            self.add(Role::Other, "the boxed dispatch", sites);
        }
    }

    /// Returns the plan's gaps.
    fn torch(&mut self) -> Result<Vec<String>> {
        let mut targets = self.torch_targets()?;
        // A stripped library hides it. Its rows would then give way to the probes of the others.
        let all_reduce = Target::Gloo(Gloo::Algorithm(Operation::AllReduce));
        if !targets.iter().any(|it| it.0 == all_reduce) {
            targets.retain(|it| !matches!(it.0, Target::Gloo(_)));
        }
        let mut ends_ranges = false;
        let is_virtual = (targets.iter()).any(|it| it.0 == Target::Gloo(Gloo::DeletingDestructor));
        for (target, extent) in &targets {
            let Some(body) = self.body(*extent) else {
                continue;
            };
            match target {
                Target::Operator { overload } => self.operator(overload, &body),
                Target::Collective { name } => self.span(SpanKind::Op, name, &body),
                Target::Backward => self.span(SpanKind::Autograd, BACKWARD, &body),
                Target::Boxed { enter } => self.boxed(*enter, &body),
                Target::RangeEnter => {
                    let (enter, exit) = (Action::RangeRequested, Action::RangeOpened);
                    let sites = self.range_start(&body, &targets);
                    let sites = sites.or_else(|| self.entry_and_exits(&body, enter, exit));
                    self.add(Role::Other, "record_function", sites);
                }
                Target::RangeExit => {
                    if let Some(sites) = self.locate(body.handover(), Action::RangeEnded) {
                        self.add(Role::Other, "record_function", Some(sites));
                        ends_ranges = true;
                    }
                }
                Target::Save => {
                    let sites = self.entry_and_exits(&body, Action::Enter, Action::Exit);
                    let (cause, detail) = (StallCause::Io, Some("torch.save"));
                    self.add(Role::Stall { cause, detail }, "torch.save", sites);
                }
                Target::Gloo(function) => self.gloo(*function, &body, *extent, is_virtual),
                Target::RangeStart | Target::AnyRangeEnd => {}
            }
        }

        let find = |wanted: fn(&Target) -> bool| targets.iter().find(|(target, _)| wanted(target));
        if !ends_ranges {
            let end = find(|it| *it == Target::AnyRangeEnd).and_then(|it| self.decode(it.1));
            let site = end.and_then(|body| body.entry(Keep::StackAndArguments));
            let sites = self.locate(site, Action::RangeEnded);
            self.add(Role::Other, "record_function", sites);
        }
        let missing = [
            (
                "operators",
                find(|it| matches!(it, Target::Operator { .. })),
            ),
            (
                "boxed and custom operators",
                find(|it| matches!(it, Target::Boxed { .. })),
            ),
            (
                "c10d operators",
                find(|it| matches!(it, Target::Collective { .. })),
            ),
            ("annotations", find(|it| *it == Target::RangeEnter)),
            ("backward passes", find(|it| *it == Target::Backward)),
        ];
        let missing = missing.iter().filter(|(_, found)| found.is_none());
        let gaps = missing.map(|(what, _)| {
            format!("{what} are not recorded, as this libtorch lacks their symbols: PyTorch's own wheels from 2.4 on have them")
        });
        Ok(gaps.collect())
    }

    fn range_start(&self, enter: &Body, targets: &[(Target, Extent)]) -> Option<Vec<Site>> {
        let mut starts = targets.iter().filter(|it| it.0 == Target::RangeStart);
        let (_, start) = starts.find(|(_, extent)| enter.calls(extent.address))?;
        let site = self.decode(*start)?.entry(Keep::StackAndArguments);
        self.locate(site, Action::RangeStarted)
    }

    fn operator(&mut self, overload: &str, body: &Body) {
        let name = torch::operator_name(&self.elf, overload, body).unwrap_or_else(|| {
            self.misnamed += 1;
            format!("aten::{overload}")
        });
        if operators::is_working(&name) || self.step_on == Some(&name) {
            self.span(SpanKind::Op, &name, body);
        }
    }

    fn span(&mut self, kind: SpanKind, name: &str, body: &Body) {
        let is_wanted =
            kind != SpanKind::Op || operators::is_common(name) || self.step_on == Some(name);
        if self.scope == Scope::Common && !is_wanted {
            return;
        }
        let sites = self.entry_and_exits(body, Action::Enter, Action::Exit);
        let role = Role::Span {
            kind,
            name: name.to_owned(),
        };
        self.add(role, name, sites);
    }

    fn cuda(&mut self, is_driver: bool) -> Result<()> {
        let (mut calls, mut parts) = (Vec::new(), Vec::new());
        self.elf.for_each_function(|symbol, extent| {
            let symbol = str::from_utf8(symbol).unwrap_or_default();
            let part = collectives::of_driver(cuda::plain_name(symbol));
            parts.extend(
                part.filter(|_| !symbol.contains('.'))
                    .map(|it| (symbol.to_owned(), it, extent)),
            );
            let wanted = self.scope == Scope::Everything || cuda::is_common(symbol);
            if let Some(class) = cuda::classify(symbol).filter(|_| wanted && !symbol.contains('.'))
            {
                calls.push((cuda::plain_name(symbol).to_owned(), class, extent));
            }
        })?;
        for (name, part, extent) in parts {
            if let Some(body) = self.body(extent) {
                let sites = self.locate(body.entry(Keep::Nothing), Action::Enter);
                self.add(Role::Collective(part), &name, sites);
            }
        }
        for (name, class, extent) in calls {
            if let Some(body) = self.body(extent) {
                let sites = self.locate(body.entry(Keep::Nothing), Action::Enter);
                let role = Role::Call {
                    class,
                    is_driver,
                    name: name.clone(),
                };
                self.add(role, &name, sites);
            }
        }
        Ok(())
    }

    fn gloo(&mut self, function: Gloo, body: &Body, extent: Extent, is_virtual: bool) {
        let entry = body.entry(Keep::StackAndAllArguments);
        let (part, sites) = match function {
            Gloo::DeletingDestructor => return,
            Gloo::Buffer => (
                Part::GlooBuffer,
                self.locate(entry, Action::EnterWithArguments),
            ),
            Gloo::Slot => (
                Part::GlooSlot,
                self.locate(entry, Action::EnterWithArguments),
            ),
            Gloo::Algorithm(operation) => {
                let rank_at = if is_virtual { 8 } else { 0 };
                let members = Members {
                    rank_at,
                    size_at: rank_at + 4,
                };
                let part = Part::Gloo {
                    operation,
                    members,
                    address: extent.address,
                };
                let exits = self.locate(body.returns(), Action::Exit);
                let sites = exits.zip(self.locate(entry, Action::EnterWithPointee));
                (part, sites.map(|(exits, entry)| [exits, entry].concat()))
            }
        };
        self.add(Role::Collective(part), "gloo's collectives", sites);
    }

    /// Returns the plan's gaps.
    fn nccl(&mut self) -> Result<Vec<String>> {
        let mut field = |name| {
            Ok::<_, anyhow::Error>(
                self.export(name)?
                    .and_then(|it| collectives::field_given_by(&it)),
            )
        };
        let members = field("ncclCommUserRank")?.zip(field("ncclCommCount")?);
        let members = members.map(|(rank_at, size_at)| Members { rank_at, size_at });
        let mut parts = Vec::new();
        self.elf.for_each_function(|symbol, extent| {
            let part = collectives::of_nccl(symbol, members);
            parts.extend(part.map(|it| (String::from_utf8_lossy(symbol).into_owned(), it, extent)));
        })?;
        for (name, part, extent) in parts {
            if let Some(body) = self.body(extent) {
                let site = body.entry(Keep::StackAndAllArguments);
                let sites = self.locate(site, Action::EnterWithArguments);
                self.add(Role::Collective(part), &name, sites);
            }
        }
        let gap =
            "this NCCL's communicators cannot be read, so collectives lack their group's size";
        Ok(Vec::from_iter(members.is_none().then(|| gap.to_owned())))
    }

    fn catches(&mut self) -> Result<()> {
        const BEGIN_CATCH: &str = "__cxa_begin_catch";
        // A stack pointer from inside the prologue would lie below the frame that was unwound.
        let body = self.export(BEGIN_CATCH)?;
        let site = body.and_then(|body| body.entry(Keep::StackAndArguments));
        let sites = self.locate(site, Action::Catch);
        self.add(Role::Other, BEGIN_CATCH, sites);
        Ok(())
    }

    /// Reading a scalar is work only on the device, so the operator is probed at its CUDA kernel.
    /// Adam reads two for each parameter on the CPU.
    fn scalar_reads(&mut self) -> Result<()> {
        const NAME: &str = "aten::_local_scalar_dense";
        match self.export("_ZN2at6native24_local_scalar_dense_cudaERKNS_6TensorE")? {
            Some(body) => self.span(SpanKind::Op, NAME, &body),
            None => self.failed[1].push(NAME.to_owned()),
        }
        Ok(())
    }

    /// A Python without the means gives an empty plan, as does a program that only starts one.
    fn collections(&mut self) -> Result<()> {
        let mut sites = self.collector_sites()?;
        // Only a `uprobe_multi` link raises a semaphore.
        if sites.is_none() && self.scope == Scope::Everything {
            sites = python::marked_sites(&self.elf)?;
        }
        if sites.is_some() {
            let (cause, detail) = (StallCause::Gc, None);
            self.add(Role::Stall { cause, detail }, "the collector", sites);
        }
        Ok(())
    }

    /// Profile-guided builds move code to a cold piece, which may return, or jump back to anywhere.
    /// So the exits are the returns themselves.
    fn collector_sites(&self) -> Result<Option<Vec<Site>>> {
        let (mut exits, mut entries) = (Vec::new(), Vec::new());
        for (extent, is_cold) in python::collector(&self.elf)? {
            if let Some(body) = self.decode(extent) {
                exits.extend(body.returns());
                entries.extend(body.entry(Keep::StackAndArguments).filter(|_| !is_cold));
            }
        }
        let sites = (self.locate(exits, Action::Exit)).zip(self.locate(entries, Action::Enter));
        Ok(sites.map(|(exits, entries)| [exits, entries].concat()))
    }

    fn nvtx(&mut self) -> Result<()> {
        for (symbol, action) in [
            ("nvtxRangePop", Action::Pop),
            ("nvtxRangePushA", Action::Push),
            ("systrace_range_pop", Action::Pop),
            ("systrace_range_push", Action::Push),
        ] {
            if let Some(body) = self.export(symbol)? {
                let sites = self.locate(body.entry(Keep::StackAndArguments), action);
                self.add(Role::Other, symbol, sites);
            }
        }
        Ok(())
    }

    fn export(&mut self, wanted: &str) -> Result<Option<Body>> {
        self.elf.keep_to_exports();
        let mut found = None;
        self.elf.for_each_function(|symbol, extent| {
            if symbol == wanted.as_bytes() {
                found = Some(extent);
            }
        })?;
        Ok(found.and_then(|extent| self.body(extent)))
    }

    /// The function's code, unless it has been planned under another name.
    fn body(&mut self, extent: Extent) -> Option<Body> {
        self.decode(extent)
            .filter(|_| self.planned.insert(extent.address))
    }

    fn decode(&self, extent: Extent) -> Option<Body> {
        let size = extent.size.min(MAX_FUNCTION_BYTES);
        Some(Body::decode(
            &self.elf.read(extent.address, size)?,
            extent.address,
        ))
    }

    /// Exits come first: sites go live in order, and no entry should be seen without its exit.
    fn entry_and_exits(&mut self, body: &Body, enter: Action, exit: Action) -> Option<Vec<Site>> {
        let exits = body.exits(|target| self.cleanups.contains(&self.elf, target));
        let mut sites = self.locate(exits, exit)?;
        let entry = self.locate(body.entry(Keep::StackAndArguments), enter)?;
        if sites
            .iter()
            .any(|it| it.file_offset == entry[0].file_offset)
        {
            return None;
        }
        sites.extend(entry);
        Some(sites)
    }

    /// Places sites in the file. There is no result unless there are some, and all have a place.
    fn locate(
        &self,
        sites: impl IntoIterator<Item = sites::Site>,
        action: Action,
    ) -> Option<Vec<Site>> {
        let located = sites.into_iter().map(|site| {
            Some(Site {
                file_offset: self.elf.file_offset(site.address)?,
                action,
                condition: site.condition,
                emulated: site.emulated,
                semaphore: 0,
            })
        });
        located
            .collect::<Option<Vec<_>>>()
            .filter(|sites| !sites.is_empty())
    }

    fn marks_steps(&self, role: &Role<String>, sites: &[Site]) -> bool {
        match (role, sites.last().map(|entry| entry.action)) {
            (Role::Span { name, .. }, _) => {
                [BACKWARD, "aten::_amp_update_scale_"].contains(&&**name)
                    || self.step_on == Some(name)
            }
            (Role::Call { .. } | Role::Stall { .. } | Role::Collective(_), _) => false,
            (_, Some(Action::EnterBoxedFirst | Action::EnterBoxedSecond)) => {
                self.step_on.is_some_and(|name| name.contains("::"))
            }
            (_, Some(Action::Push | Action::Pop)) => self.step_on.is_some(),
            (Role::Other, _) => true,
        }
    }

    fn add(&mut self, role: Role<String>, label: &str, sites: Option<Vec<Site>>) {
        // The sidecar's own NVTX hooks are called only for the ranges that it does not record.
        let is_nvtx =
            (sites.iter().flatten()).any(|it| matches!(it.action, Action::Push | Action::Pop));
        let has_stub = matches!(role, Role::Span { .. } | Role::Other) && !is_nvtx;
        match sites {
            Some(sites) => {
                let marks_steps = self.marks_steps(&role, &sites);
                self.functions.push(Function {
                    role,
                    sites,
                    marks_steps,
                    has_stub,
                });
            }
            None => self.failed[usize::from(has_stub)].push(label.to_owned()),
        }
    }
}

fn contains(symbol: &[u8], part: &str) -> bool {
    memchr::memmem::find(symbol, part.as_bytes()).is_some()
}
