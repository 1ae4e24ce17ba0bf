//! The functions of libtorch that are probed, recognised by their mangled names.

use iced_x86::Mnemonic;
use tracer_common::probe::Action;
use tracer_process::elf::Elf;

use super::collectives::{self, Gloo};
use super::sites::Body;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// `at::_ops::<overload>::call`, through which C++ and the Python bindings reach an operator.
    Operator {
        overload: String,
    },
    /// A c10d operator's kernel. Its callers have the dispatch inlined.
    Collective {
        name: String,
    },
    /// `Dispatcher::callBoxed`: `torch.ops`, custom operators and TorchScript.
    Boxed {
        enter: Action,
    },
    Backward,
    RangeEnter,
    /// Its local callee, which shows name and range together, for one trap in place of five.
    RangeStart,
    /// The wrapper that ends a user's range. Stripped libraries do not show it.
    RangeExit,
    /// `RecordFunction::end`, which every autograd node also calls.
    AnyRangeEnd,
    /// Where `torch.save` checksums and writes a tensor.
    Save,
    Gloo(Gloo),
}

pub fn recognise(symbol: &[u8]) -> Option<Target> {
    if let Some(rest) = symbol.strip_prefix(b"_ZN2at4_ops") {
        let (overload, rest) = identifier(rest)?;
        let overload = overload.to_owned();
        return rest
            .starts_with(b"4callE")
            .then_some(Target::Operator { overload });
    }
    if let Some(rest) = symbol.strip_prefix(b"_ZN4c10d3ops12_GLOBAL__N_1") {
        // Some compilers mark its internal linkage.
        let (kernel, _) = identifier(rest.strip_prefix(b"L").unwrap_or(rest))?;
        let name = kernel.strip_suffix("CPU").or(kernel.strip_suffix("CUDA"))?;
        let name = format!("c10d::{name}");
        return Some(Target::Collective { name });
    }
    if let Some(function) = collectives::of_gloo(symbol) {
        return Some(Target::Gloo(function));
    }
    if symbol.starts_with(b"_ZNK3c1010Dispatcher9callBoxedE") {
        // The `.isra` copies have dropped the unused `this`.
        let enter = match memchr::memmem::find(symbol, b".isra.") {
            Some(_) => Action::EnterBoxedFirst,
            None => Action::EnterBoxedSecond,
        };
        return Some(Target::Boxed { enter });
    }
    let singles: [(&[u8], Target); 6] = [
        (
            b"_ZN6caffe29serialize19PyTorchStreamWriter11writeRecordE",
            Target::Save,
        ),
        (
            b"_ZN5torch8autograd8profilerL21record_function_enterE",
            Target::RangeStart,
        ),
        (b"_ZN5torch8autograd6Engine7executeE", Target::Backward),
        (
            b"_ZN5torch8autograd8profiler25record_function_enter_newE",
            Target::RangeEnter,
        ),
        (
            b"_ZN5torch8autograd8profilerL24record_function_exit_newE",
            Target::RangeExit,
        ),
        (b"_ZN2at14RecordFunction3endEv", Target::AnyRangeEnd),
    ];
    // A compiler's copy of one of these may take its arguments in other registers.
    let mut singles = singles.into_iter().filter(|_| !symbol.contains(&b'.'));
    singles.find_map(|(prefix, target)| symbol.starts_with(prefix).then_some(target))
}

/// Splits a length-prefixed identifier off the front of a mangled name.
fn identifier(mangled: &[u8]) -> Option<(&str, &[u8])> {
    let digits = mangled.iter().take_while(|it| it.is_ascii_digit()).count();
    let length = str::from_utf8(&mangled[..digits]).ok()?.parse().ok()?;
    let (name, rest) = mangled[digits..].split_at_checked(length)?;
    Some((str::from_utf8(name).ok()?, rest))
}

/// The operator's name as PyTorch spells it.
///
/// The symbol joins name and overload with an underscore, so `add__Tensor` could split in several
/// places. The function looks its schema up on first use, in a callee that holds the true name.
pub fn operator_name(elf: &Elf, overload: &str, body: &Body) -> Option<String> {
    const LOOKUP_BYTES: u64 = 128;
    let calls = body.instructions().iter().filter(|it| it.is_call_near());
    let callees = calls.filter_map(|call| {
        let target = call.near_branch_target();
        Some(Body::decode(&elf.read(target, LOOKUP_BYTES)?, target))
    });
    let mut names = callees.filter_map(|callee| name_loaded_by(elf, overload, &callee));
    names.next().or_else(|| name_loaded_by(elf, overload, body))
}

fn name_loaded_by(elf: &Elf, overload: &str, body: &Body) -> Option<String> {
    // A PLT stub's neighbours are not part of it.
    let instructions = body.instructions().iter();
    instructions
        .take_while(|it| !it.is_jmp_near_indirect())
        .filter(|it| it.mnemonic() == Mnemonic::Lea && it.is_ip_rel_memory_operand())
        .find_map(|load| {
            let text = elf.read(load.ip_rel_memory_address(), overload.len() as u64 + 8)?;
            let text = str::from_utf8(&text[..memchr::memchr(0, &text)?]).ok()?;
            let matches = overload.starts_with(text.strip_prefix("aten::")?);
            matches.then(|| text.to_owned())
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_call_marks_an_operator() {
        let overload = "add__Tensor".to_owned();
        assert_eq!(
            recognise(b"_ZN2at4_ops11add__Tensor4callERNS_6TensorE"),
            Some(Target::Operator { overload })
        );
        assert_eq!(recognise(b"_ZN2at4_ops2mm10redispatchEN3c10E"), None);
        assert_eq!(recognise(b"_ZN2at4_ops99mm4callE"), None);
    }

    #[test]
    fn a_collective_is_named_without_its_back_end() {
        for kernel in ["14allreduce_CUDA", "L13allreduce_CPU"] {
            let name = "c10d::allreduce_".to_owned();
            let symbol = format!("_ZN4c10d3ops12_GLOBAL__N_1{kernel}EN3c10E");
            assert_eq!(
                recognise(symbol.as_bytes()),
                Some(Target::Collective { name })
            );
        }
    }
}
