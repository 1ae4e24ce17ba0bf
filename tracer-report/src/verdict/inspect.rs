//! The command that looks inside the hottest kernel.

use std::path::Path;

use tracer_query::text::{identifiers, percent, ratio, shell_word};

use super::model::Inspection;
use crate::facts::{Basis, Report, Vendor};

/// A kernel with less of the time than this is not worth a look inside.
const LEAST_SHARE: f64 = 0.05;
const ANY_COMMAND: &str = "YOUR_COMMAND";
/// More template arguments than this seldom narrow a filter further.
const MOST_WORDS: usize = 4;

impl Inspection {
    /// Collectives are passed over: replayed on one rank, they wait for the others for ever.
    pub(super) fn of(basis: &Basis<'_>) -> Option<Self> {
        let report = basis.report;
        let kernels = &report.kernels.rows;
        let place = kernels
            .iter()
            .position(|it| it.category != "communication")?;
        let kernel = &kernels[place];
        let ncu = || {
            Some(format!(
                "ncu --set full -c 3 {} {}",
                filter(&kernel.name)?,
                job(report)
            ))
        };
        let (tool, command) = match report.vendor() {
            // A whole graph is not a kernel that a filter could name.
            Vendor::Nvidia => (
                "Nsight Compute",
                ncu().filter(|_| !kernel.name.starts_with("(graph ")),
            ),
            Vendor::Amd => ("ROCm Compute Profiler (rocprof-compute)", None),
            Vendor::Ascend => ("MindStudio's operator profiler (msprof op)", None),
            Vendor::Intel => ("Intel's VTune or unitrace", None),
            Vendor::Tpu => ("XProf's op profile", None),
            Vendor::Unknown => ("The device's own profiler", None),
        };
        let share = basis.share_of_kernels(kernel.total_ns);
        let command = command.filter(|_| share >= LEAST_SHARE);
        let offer = match command {
            Some(_) => "can look inside it:".to_owned(),
            None if share >= LEAST_SHARE => "can look inside it.".to_owned(),
            None => format!(
                "would gain little: it takes {} of {}.",
                percent(share),
                basis.whole()
            ),
        };
        let passed_over = match place {
            0 => "",
            _ => "Collectives are passed over: they hang under replay. ",
        };
        Some(Self {
            name: kernel.name.clone(),
            share: ratio(
                kernel.total_ns,
                report.categories.iter().map(|it| it.total_ns).sum(),
            ),
            text: format!("{passed_over}{tool} {offer}"),
            command,
        })
    }
}

/// ncu's options that select the kernel. Only letters, digits and `_` of the name get into them,
/// so nothing in it can act on a shell or a regex.
fn filter(name: &str) -> Option<String> {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let (function, mut arguments) = identifiers(name);
    arguments.dedup();
    if name.starts_with("_Z") && name.chars().all(is_word) {
        return Some(format!("--kernel-name-base mangled -k {name}"));
    }
    if arguments.is_empty() && !function.is_empty() && function.chars().all(is_word) {
        return Some(format!("-k {function}"));
    }
    // PyTorch's generic kernels differ only in template arguments, which each demangler spells in
    // its own way. Their names keep their order, though.
    let names = std::iter::once(&function).chain(&arguments);
    let words = names.flat_map(|name| name.split(|c| !is_word(c)));
    let words: Vec<_> = words
        .filter(|word| !word.is_empty())
        .take(MOST_WORDS)
        .collect();
    (!words.is_empty()).then(|| {
        format!(
            "--kernel-name-base demangled -k 'regex:{}'",
            words.join(".*")
        )
    })
}

/// The job's command, if it can be pasted. A trace does not keep its quoting.
fn job(report: &Report) -> &str {
    let is_plain = |word: &str| {
        let parts = word.trim_start_matches('-').split('=');
        parts
            .into_iter()
            .all(|part| shell_word(Path::new(part)) == part)
    };
    match &report.processes.rows[..] {
        [only]
            if report.tool() == "systrace"
                && only.command.len() <= 200
                && !only.command.starts_with('-')
                && only.command.split(' ').all(is_plain) =>
        {
            &only.command
        }
        _ => ANY_COMMAND,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_holds_only_the_words_of_a_name() {
        let regex = |words| format!("--kernel-name-base demangled -k 'regex:{words}'");
        for (name, options) in [
            (
                "ampere_sgemm_128x64_tn",
                "-k ampere_sgemm_128x64_tn".to_owned(),
            ),
            ("void ns::scale(float*, int)", "-k scale".to_owned()),
            (
                "_Z5scalePfi",
                "--kernel-name-base mangled -k _Z5scalePfi".to_owned(),
            ),
            (
                "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<\
                 float>, std::array<char*, 3ul> >(int)",
                regex("vectorized_elementwise_kernel.*CUDAFunctor_add.*float"),
            ),
            ("x'; touch \"$HOME\" #\n", regex("x.*touch.*HOME")),
            ("-o", regex("o")),
        ] {
            assert_eq!(filter(name), Some(options));
        }
        assert_eq!(filter("'; ?"), None);
    }
}
