//! Shortens a C++ kernel's name to the part that tells it from others.
//!
//! PyTorch runs most ops through a few generic kernels, so what matters is often a functor deep in
//! the template arguments, and seldom the namespaces or the parameters.

use unicode_width::UnicodeWidthStr;

use super::width::elide;

pub(super) fn shorten(name: &str, columns: usize) -> String {
    if name.width() <= columns && !name.contains("::") {
        return name.to_owned();
    }
    let name = name.strip_prefix("void ").unwrap_or(name);
    let name = name.replace("(anonymous namespace)::", "");
    let name = without_brackets(&without_brackets(&name, '(', ')'), '{', '}');
    let Some((function, arguments)) = name.split_once('<') else {
        return elide(unqualified(&name), columns);
    };
    let function = unqualified(function);
    let mut telling: Vec<&str> = Vec::new();
    for word in arguments.split(['<', '>', ',', ' ', '*', '&']) {
        let word = unqualified(word);
        if is_telling(word) && !telling.contains(&word) {
            telling.push(word);
        }
    }
    // The first is kept even if it has to be cut.
    let spell = |kept: usize| match kept {
        0 => format!("{function}<…>"),
        _ if kept < telling.len() => format!("{function}<{}, …>", telling[..kept].join(", ")),
        _ => format!("{function}<{}>", telling.join(", ")),
    };
    let fits = |text: &String| text.width() <= columns;
    let longest = (1..=telling.len()).rev().map(spell).find(fits);
    longest.unwrap_or_else(|| elide(&spell(telling.len().min(1)), columns))
}

fn without_brackets(text: &str, open: char, close: char) -> String {
    let mut depth = 0_usize;
    let outside = |&c: &char| {
        let was_outside = depth == 0;
        if c == open {
            depth += 1;
        } else if c == close {
            depth = depth.saturating_sub(1);
        }
        was_outside && depth == 0
    };
    text.chars().filter(outside).collect()
}

/// A lambda has no name, so it goes by the function that holds it.
fn unqualified(path: &str) -> &str {
    let mut names = path.trim().rsplit("::");
    let found = names.find(|name| !name.is_empty() && *name != "operator");
    found.unwrap_or_default()
}

fn is_telling(word: &str) -> bool {
    #[rustfmt::skip]
    const PLUMBING: [&str; 14] = [
        "true", "false", "const", "unsigned", "char", "int", "void", "Array", "array",
        "OffsetCalculator", "TrivialOffsetCalculator", "gpu_kernel_impl", "gpu_kernel_impl_nocast",
        "func_wrapper_t",
    ];
    word.starts_with(|c: char| c.is_alphabetic() || c == '_') && !PLUMBING.contains(&word)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_what_tells_kernels_apart() {
        for (name, short) in [
            ("ampere_sgemm_128x64_tn", "ampere_sgemm_128x64_tn"),
            ("scale(float*, int)", "scale(float*, int)"),
            (
                "void at::native::vectorized_elementwise_kernel<4, \
                 at::native::CUDAFunctor_add<float>, at::detail::Array<char*, 3> >(int, \
                 at::native::CUDAFunctor_add<float>, at::detail::Array<char*, 3>)",
                "vectorized_elementwise_kernel<CUDAFunctor_add, float>",
            ),
            (
                "void at::native::elementwise_kernel<128, 2, at::native::gpu_kernel_impl<\
                 at::native::direct_copy_kernel_cuda(at::TensorIteratorBase&)::{lambda()#2}::\
                 operator()() const::{lambda(float)#1}>(at::TensorIteratorBase&)::{lambda(int)#1}>\
                 (int)",
                "elementwise_kernel<direct_copy_kernel_cuda>",
            ),
            (
                "void (anonymous namespace)::softmax_warp_forward<9, false>(float*)",
                "softmax_warp_forward<…>",
            ),
        ] {
            assert_eq!(shorten(name, 60), short);
        }
    }

    #[test]
    fn any_name_fits() {
        for name in [
            "a::<",
            ")(::",
            "::",
            &"字".repeat(99),
            &"a<b::c, ".repeat(99),
        ] {
            assert!(shorten(name, 20).width() <= 20, "{name}");
        }
    }
}
