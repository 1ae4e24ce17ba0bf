//! The probes of collectives resolve in the real libraries of each installed PyTorch release.

#[path = "rig/python.rs"]
mod python;

use std::collections::BTreeSet;
use std::fs::File;
use std::process::Command;

use tracer_capture::probes::plan::{Brief, Part, Plan, Role, Scope, plan};
use tracer_process::job::LibraryKind;

const FIND: &str = "import sysconfig; print(sysconfig.get_path('purelib'), end='')";

fn output(command: &mut Command) -> String {
    String::from_utf8(command.output().unwrap().stdout).unwrap()
}

fn parts(path: &str, kind: LibraryKind) -> Vec<Part> {
    let brief = Brief {
        scope: Scope::Everything,
        step_on: None,
    };
    let Plan {
        functions, gaps, ..
    } = plan(&File::open(path).unwrap(), kind, &brief).unwrap();
    assert_eq!(gaps, [""; 0], "{path}");
    let parts = functions.into_iter().filter_map(|it| match it.role {
        Role::Collective(part) => Some(part),
        _ => None,
    });
    parts.collect()
}

#[test]
fn every_collective_that_nccl_declares_is_probed_at_its_own_arguments() {
    for python in python::all().into_iter().filter(|it| python::has_cuda(it)) {
        let site = output(Command::new(python).args(["-c", FIND]));
        let header = std::fs::read_to_string(format!("{site}/nvidia/nccl/include/nccl.h")).unwrap();
        let library = format!("{site}/nvidia/nccl/lib/libnccl.so.2");
        let declarations = header.split("\nncclResult_t").filter_map(|it| {
            let (name, rest) = it.trim_start().strip_prefix("nccl")?.split_once('(')?;
            let arguments: Vec<_> = rest.split_once(");")?.0.split(',').collect();
            let place = |word| arguments.iter().position(|it| it.contains(word));
            let count = place("count").filter(|it| place("ncclDataType_t") == Some(it + 1))?;
            // One-sided transfers are no collectives.
            (!name.contains("Signal")).then_some((count as u8, place("ncclComm_t")? as u8))
        });
        let mut declared: Vec<_> = declarations.collect();
        let (parts, mut planned) = (parts(&library, LibraryKind::Nccl), Vec::new());
        for part in &parts {
            if let Part::Nccl {
                count,
                communicator,
                members,
                ..
            } = *part
            {
                let members = members.unwrap();
                assert_eq!(members.size_at, members.rank_at + 4, "{library}");
                planned.push((count, communicator));
            }
        }
        declared.sort_unstable();
        planned.sort_unstable();
        assert!(declared.len() >= 8, "{library}");
        assert_eq!(planned, declared, "{library}");
        assert!(parts.contains(&Part::GroupStart) && parts.contains(&Part::GroupEnd));
    }
}

#[test]
fn gloos_algorithms_are_probed() {
    for python in python::all() {
        let site = output(Command::new(python).args(["-c", FIND]));
        let parts = parts(
            &format!("{site}/torch/lib/libtorch_cpu.so"),
            LibraryKind::Torch,
        );
        let operations = parts.iter().filter_map(|it| match it {
            Part::Gloo { operation, .. } => Some(format!("{operation:?}")),
            _ => None,
        });
        assert_eq!(
            Vec::from_iter(operations.collect::<BTreeSet<_>>()).join(" "),
            "AllGather AllReduce AllToAll Barrier Broadcast Gather Reduce Scatter"
        );
        assert!(parts.contains(&Part::GlooBuffer) && parts.contains(&Part::GlooSlot));
    }
}
