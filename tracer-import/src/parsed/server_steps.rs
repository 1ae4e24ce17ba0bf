//! The ranges that vLLM and SGLang put around each step while their profilers run.

use std::ops::Range;

use tracer_store::event::Tid;
use tracer_store::rows::StepPhase::{self, Decode, Mixed, Prefill};

pub struct ServerStep {
    pub tid: Tid,
    /// In the file's time.
    pub times: Range<i64>,
    pub phase: Option<StepPhase>,
}

/// `None` unless an annotation of this name is a step.
pub fn phase_of(name: &str) -> Option<Option<StepPhase>> {
    match name.strip_prefix("execute_") {
        Some(counts) => of_vllm(counts),
        None => Some(of_sglang(name.strip_prefix("step[")?.split_once(" bs=")?.0)),
    }
}

/// `context_1(40)_generation_7(7)`, with or without a total before it and details in the brackets.
fn of_vllm(counts: &str) -> Option<Option<StepPhase>> {
    let after = |word: &str| {
        let digits = counts
            .split_once(word)?
            .1
            .split(|it: char| !it.is_ascii_digit())
            .next()?;
        digits.parse::<u64>().ok()
    };
    if let Some(both) = after("context_").zip(after("_generation_")) {
        return match both {
            // It only lets go of finished requests.
            (0, 0) => None,
            (0, _) => Some(Some(Decode)),
            (_, 0) => Some(Some(Prefill)),
            _ => Some(Some(Mixed)),
        };
    }
    // In older releases, a cached request may be either decoding or part of the way through its prompt.
    match after("new_").zip(after("_cached_"))? {
        (0, 0) => None,
        (_, 0) => Some(Some(Prefill)),
        _ => Some(None),
    }
}

/// A draft model runs in both phases.
fn of_sglang(mode: &str) -> Option<StepPhase> {
    match mode {
        "EXTEND" => Some(Prefill),
        "DECODE" | "VERIFY" | "TARGET_VERIFY" => Some(Decode),
        "MIXED" => Some(Mixed),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gives_the_phase_only_where_it_leaves_no_doubt() {
        for (name, expected) in [
            ("execute_context_2(80)_generation_0(0)", Some(Some(Prefill))),
            ("execute_context_1(8)_generation_10(10)", Some(Some(Mixed))),
            (
                "execute_3_context_0(sq0sk0sqsq0sqsk0)_generation_3(sq3sk9sqsq3sqsk9)",
                Some(Some(Decode)),
            ),
            ("execute_context_0(0)_generation_0(0)", None),
            ("execute_new_0_cached_4", Some(None)),
            ("execute_model", None),
            ("step[EXTEND bs=1 toks=7]", Some(Some(Prefill))),
            ("step[DECODE bs=4]", Some(Some(Decode))),
            ("step[DRAFT bs=4]", Some(None)),
            ("step[3]", None),
        ] {
            assert_eq!(phase_of(name), expected, "{name}");
        }
    }
}
