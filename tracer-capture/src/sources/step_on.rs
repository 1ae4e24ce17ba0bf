//! Tells the user when the span that `--step-on` names never came.

use rustc_hash::FxHashSet;
use tracer_join::nearest_names;
use tracer_store::event::NameId;
use tracer_store::names::Names;

pub struct StepOn {
    pub name: String,
    seen: FxHashSet<NameId>,
    /// Whether an operator has run in a Python function of that name.
    pub has_seen_function: bool,
}

impl StepOn {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            seen: FxHashSet::default(),
            has_seen_function: false,
        }
    }

    pub fn saw(&mut self, span: NameId) {
        self.seen.insert(span);
    }

    /// `functions` are those that the job's stacks have shown.
    pub fn complaint<'a>(
        &self,
        names: &'a Names,
        functions: impl Iterator<Item = &'a str>,
        has_budget: bool,
    ) -> Option<String> {
        let mut seen: Vec<_> = self.seen.iter().map(|&it| names.get(it)).collect();
        let spans = seen.len();
        if seen.contains(&&*self.name) || self.has_seen_function && !has_budget {
            return None;
        }
        seen.extend(functions);
        let (name, has_stacks) = (&self.name, seen.len() > spans);
        let hint = nearest_names(name, seen);
        Some(match (self.has_seen_function, has_stacks) {
            (true, _) => format!(
                "--step-on gave no steps: {name:?} is a Python function, whose calls show only \
                 while every operator is recorded. Leave out --budget"
            ),
            (_, true) => format!(
                "--step-on gave no steps: the job began no span named {name:?} and ran no \
                 operator in such a function, {hint}"
            ),
            (_, false) => format!(
                "--step-on gave no steps: the job began no span named {name:?}, {hint}. A Python \
                 function shows only through its operators, at --level standard or full, and not \
                 with uprobes"
            ),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_names_come_first_until_the_right_one_is_seen() {
        let (mut step_on, mut names) = (StepOn::new("Train_step"), Names::default());
        let complaint = |it: &StepOn, names: &Names| it.complaint(names, [].into_iter(), false);
        assert!(
            complaint(&step_on, &names)
                .unwrap()
                .contains("nor any other")
        );
        for name in ["aten::mm", "eval_step", "backward", "train_step"] {
            step_on.saw(names.intern(name));
        }
        let said = complaint(&step_on, &names).unwrap();
        assert!(said.contains(r#"were "train_step", "eval_step""#), "{said}");
        step_on.saw(names.intern("Train_step"));
        assert_eq!(complaint(&step_on, &names), None);
    }
}
