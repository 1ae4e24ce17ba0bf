//! Shortens a C++ kernel's name to the part that tells it from others.
//!
//! PyTorch runs most ops through a few generic kernels, so what matters is often a functor deep in
//! the template arguments, and seldom the namespaces or the parameters.

use unicode_width::UnicodeWidthStr;

use super::width::elide;

/// Short forms for names that are shown together.
pub fn shorten(names: &[impl AsRef<str>], columns: usize) -> Vec<String> {
    let names: Vec<_> = names
        .iter()
        .map(|name| Name::parse(name.as_ref()))
        .collect();
    let alone: Vec<_> = names.iter().map(|name| name.spell(&[], columns)).collect();
    let apart = |(name, short): (&Name<'_>, &String)| {
        let twins = names
            .iter()
            .zip(&alone)
            .filter(|(_, other)| *other == short);
        let differences = twins.filter_map(|(twin, _)| name.first_difference(twin));
        name.spell(&differences.collect::<Vec<_>>(), columns)
    };
    names.iter().zip(&alone).map(apart).collect()
}

/// The function's own name, and the names among its template arguments, in their order.
pub fn identifiers(name: &str) -> (String, Vec<String>) {
    let mut name = Name::parse(name);
    name.words.retain(|word| is_telling(word));
    (name.function, name.words)
}

struct Name<'a> {
    whole: &'a str,
    function: String,
    /// The words of the template arguments, at any depth, without their namespaces.
    words: Vec<String>,
}

impl<'a> Name<'a> {
    fn parse(whole: &'a str) -> Self {
        let name = whole.strip_prefix("void ").unwrap_or(whole);
        let name = name.replace("(anonymous namespace)::", "");
        let name = without_brackets(&without_brackets(&name, '(', ')'), '{', '}');
        let (function, arguments) = name.split_once('<').unwrap_or((&name, ""));
        let words = arguments
            .split(['<', '>', ',', ' ', '*', '&'])
            .map(unqualified);
        Self {
            whole,
            function: unqualified(function).to_owned(),
            words: words.filter(|w| !w.is_empty()).map(str::to_owned).collect(),
        }
    }

    fn first_difference(&self, other: &Name<'_>) -> Option<&str> {
        let mut pairs = self.words.iter().zip(&other.words);
        pairs.find(|(a, b)| a != b).map(|(word, _)| word.as_str())
    }

    /// The function with the words `first`, then as many telling words as fit.
    fn spell(&self, first: &[&str], columns: usize) -> String {
        let function = &self.function;
        if self.whole.width() <= columns && !self.whole.contains("::") {
            return self.whole.to_owned();
        }
        if self.words.is_empty() {
            return elide(function, columns);
        }
        let telling = self
            .words
            .iter()
            .map(String::as_str)
            .filter(|w| is_telling(w));
        let mut words: Vec<&str> = Vec::new();
        for word in first.iter().copied().chain(telling) {
            if !words.contains(&word) {
                words.push(word);
            }
        }
        let keeping = |kept: usize| match kept {
            0 => format!("{function}<…>"),
            _ if kept < words.len() => format!("{function}<{}, …>", words[..kept].join(", ")),
            _ => format!("{function}<{}>", words.join(", ")),
        };
        let fits = |text: &String| text.width() <= columns;
        let longest = (1..=words.len()).rev().map(keeping).find(fits);
        longest.unwrap_or_else(|| elide(&keeping(words.len().min(1)), columns))
    }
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
            assert_eq!(shorten(&[name], 60), [short]);
        }
    }

    #[test]
    fn twins_show_where_they_differ() {
        let names = [
            "a::k<128, 4, a::Add>",
            "a::k<128, 2, a::Add>",
            "a::k<64, 2, a::Mul>",
        ];
        assert_eq!(shorten(&names, 60), ["k<4, Add>", "k<2, Add>", "k<Mul>"]);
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
            assert!(shorten(&[name], 20)[0].width() <= 20, "{name}");
        }
    }
}
