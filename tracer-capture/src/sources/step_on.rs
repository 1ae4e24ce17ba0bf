//! Tells the user when the span that `--step-on` names never came.

use rustc_hash::FxHashSet;
use tracer_store::event::NameId;
use tracer_store::names::Names;

const SUGGESTIONS: usize = 3;
/// Comparing takes time by the square of a name's length.
const COMPARED_CHARS: usize = 80;

pub struct StepOn {
    pub name: String,
    seen: FxHashSet<NameId>,
}

impl StepOn {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            seen: FxHashSet::default(),
        }
    }

    pub fn saw(&mut self, span: NameId) {
        self.seen.insert(span);
    }

    pub fn complaint(&self, names: &Names) -> Option<String> {
        let mut seen: Vec<_> = self.seen.iter().map(|&it| names.get(it)).collect();
        if seen.contains(&&*self.name) {
            return None;
        }
        let short =
            |text: &str| -> String { text.to_lowercase().chars().take(COMPARED_CHARS).collect() };
        let wanted = short(&self.name);
        seen.sort_by_cached_key(|&it| {
            let likeness = strsim::sorensen_dice(&wanted, &short(it));
            ((-1e6 * likeness) as i64, it)
        });
        let nearest: Vec<_> = seen
            .iter()
            .take(SUGGESTIONS)
            .map(|it| format!("{it:?}"))
            .collect();
        let hint = match nearest.is_empty() {
            true => "nor any other".into(),
            false => format!("and the nearest were {}", nearest.join(", ")),
        };
        Some(format!(
            "--step-on gave no steps: the job began no span named {:?}, {hint}",
            self.name
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_names_come_first_until_the_right_one_is_seen() {
        let (mut step_on, mut names) = (StepOn::new("Train_step"), Names::default());
        assert!(
            step_on
                .complaint(&names)
                .unwrap()
                .ends_with("nor any other")
        );
        for name in ["aten::mm", "eval_step", "backward", "train_step"] {
            step_on.saw(names.intern(name));
        }
        let complaint = step_on.complaint(&names).unwrap();
        assert!(
            complaint.contains(r#"were "train_step", "eval_step""#),
            "{complaint}"
        );
        step_on.saw(names.intern("Train_step"));
        assert_eq!(step_on.complaint(&names), None);
    }
}
