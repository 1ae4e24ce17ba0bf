//! Where each site needs a link of its own, fewer operators are planned, and the same step probe.

#[path = "rig/python.rs"]
mod python;

use std::collections::BTreeMap;
use std::fs::File;

use tracer_capture::probes::plan::{Brief, Role, Scope, plan};
use tracer_process::job::LibraryKind;
use tracer_store::event::SpanKind;

/// The file offsets of each operator's sites, and of the step probe's.
fn sites(scope: Scope) -> (BTreeMap<String, Vec<u64>>, Vec<u64>) {
    const FIND: &str = "import sysconfig; print(sysconfig.get_path('purelib'), end='')";
    let site = std::process::Command::new(python::pinned())
        .args(["-c", FIND])
        .output();
    let site = String::from_utf8(site.unwrap().stdout).unwrap();
    let library = File::open(format!("{site}/torch/lib/libtorch_cpu.so")).unwrap();
    let (mut ops, mut steps, step_on) = (BTreeMap::<_, Vec<_>>::new(), Vec::new(), None);
    let plan = plan(&library, LibraryKind::Torch, &Brief { scope, step_on }).unwrap();
    for function in plan.functions {
        let sites = match function.role {
            Role::Span {
                kind: SpanKind::Op,
                name,
            } => ops.entry(name).or_default(),
            _ if function.marks_steps => &mut steps,
            _ => continue,
        };
        sites.extend(function.sites.iter().map(|it| it.file_offset));
    }
    (ops, steps)
}

#[test]
fn only_the_commonest_operators_are_probed_and_at_the_same_sites() {
    let ((common, steps), (all, all_steps)) = (sites(Scope::Common), sites(Scope::Everything));
    assert!(common.contains_key("aten::mm") && common.contains_key("aten::addmm"));
    assert!(common.len() < 20 && all.len() > 500);
    assert!(common.iter().all(|(name, sites)| all[name] == *sites));
    assert!(!steps.is_empty());
    assert_eq!(steps, all_steps);
}
