//! Chooses the training function among the compiled functions that a job calls.
//!
//! Any function that is called once in each turn of the loop gives the right steps. Names come
//! first, and then counts. The choice stays until a better function shows, or it falls silent.

use tracer_store::event::NameId;

/// A function has to be called this often to be chosen, unless its name leaves no doubt.
const LEAST_CALLS: u32 = 3;
/// A function that is called this many times less often than another is no part of every turn.
const RARE: u32 = 6;
/// After this many calls of one like it, and none of its own, the choice is given up.
const SUCCESSOR_CALLS: u32 = 64;
/// After this long it is given up for a lesser one too. An evaluation is seldom longer.
const SILENCE_NS: i64 = 30_000_000_000;
const MAX_RIVALS: usize = 256;

const ASIDE: &str = "accuracy block create eval evaluate init initialize layer log loss metric \
    metrics predict test val valid validate validation";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Function {
    pub name: NameId,
    /// Keras trains and evaluates under one name. Training takes the optimizer's variables too.
    pub inputs: u32,
}

/// What a name suggests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Likeness {
    Aside,
    Plain,
    Step,
    Training,
}

impl Likeness {
    fn of(name: &str) -> Self {
        let has = |list: &str| {
            let mut words = name.split(|it: char| !it.is_ascii_alphabetic());
            words.any(|word| list.split(' ').any(|it| it.eq_ignore_ascii_case(word)))
        };
        if has(ASIDE) {
            Self::Aside
        } else if has("train training") {
            Self::Training
        } else if has("step") || name == "update" {
            Self::Step
        } else {
            Self::Plain
        }
    }
}

#[derive(Clone, Copy)]
struct Rival {
    function: Function,
    likeness: Likeness,
    calls: u32,
    last_ns: i64,
}

impl Rival {
    fn beats(&self, other: &Self) -> bool {
        let (own, theirs) = (self.function, other.function);
        self.likeness > other.likeness || own.name == theirs.name && own.inputs > theirs.inputs
    }
}

#[derive(Default)]
pub struct Training {
    /// PyTorch trains, so these functions only feed it.
    pub has_backward: bool,
    chosen: Option<Rival>,
    /// The others. Those that cannot beat the choice are counted from its last call.
    rivals: Vec<Rival>,
}

impl Training {
    /// Whether this call starts a step. `trains` says that the function is known to.
    pub fn is_step(
        &mut self,
        function: Function,
        (name, trains): (&str, bool),
        time_ns: i64,
    ) -> bool {
        if self.has_backward {
            return false;
        }
        if self.chosen.is_none_or(|it| it.function != function) {
            let likeness = || {
                if trains {
                    Likeness::Training
                } else {
                    Likeness::of(name)
                }
            };
            let rival = self.count(function, likeness, time_ns);
            if !self.wins(&rival) {
                return false;
            }
            self.chosen = Some(rival);
        }
        if let Some(chosen) = &mut self.chosen {
            (chosen.calls, chosen.last_ns) = (chosen.calls.saturating_add(1), time_ns);
            self.rivals.retain(|it| it.beats(chosen));
        }
        true
    }

    fn count(
        &mut self,
        function: Function,
        likeness: impl Fn() -> Likeness,
        time_ns: i64,
    ) -> Rival {
        if self.rivals.len() == MAX_RIVALS {
            self.rivals.clear();
        }
        let place = self.rivals.iter().position(|it| it.function == function);
        let place = place.unwrap_or_else(|| {
            self.rivals.push(Rival {
                function,
                likeness: likeness(),
                calls: 0,
                last_ns: 0,
            });
            self.rivals.len() - 1
        });
        let rival = &mut self.rivals[place];
        (rival.calls, rival.last_ns) = (rival.calls.saturating_add(1), time_ns);
        *rival
    }

    fn wins(&self, rival: &Rival) -> bool {
        let may_follow = self.chosen.is_none_or(|chosen| {
            let is_alike = rival.likeness == chosen.likeness;
            let is_silent = rival.last_ns - chosen.last_ns > SILENCE_NS;
            // One that was chosen for its name and never came again only set the job up.
            let was_set_up = chosen.calls <= 2 && rival.calls >= 2 * RARE;
            rival.beats(&chosen)
                || was_set_up && rival.likeness >= Likeness::Step
                || is_alike && !chosen.beats(rival) && rival.calls >= SUCCESSOR_CALLS
                || is_silent && (is_alike || rival.likeness > Likeness::Aside)
        });
        may_follow && (rival.likeness == Likeness::Training || self.is_the_turn(rival))
    }

    /// Whether it is the least called of the best functions that are part of every turn.
    fn is_the_turn(&self, rival: &Rival) -> bool {
        let most = self
            .rivals
            .iter()
            .filter(|it| it.likeness >= rival.likeness);
        let most = most.map(|it| it.calls).max().unwrap_or(0);
        let is_regular = |it: &&Rival| it.calls.saturating_add(1).saturating_mul(RARE) > most;
        let is_before = |it: &Rival| {
            it.likeness > rival.likeness || it.likeness == rival.likeness && it.calls < rival.calls
        };
        // Calls in a row may be the start of a turn whose rest has yet to show.
        let is_alone = self
            .rivals
            .iter()
            .all(|it| it.function == rival.function || it.likeness < rival.likeness);
        let is_open = is_alone && rival.likeness <= Likeness::Plain;
        rival.calls >= if is_open { RARE } else { LEAST_CALLS }
            && is_regular(&rival)
            && !self.rivals.iter().filter(is_regular).any(is_before)
    }
}

#[cfg(test)]
mod tests {
    use tracer_store::names::Names;

    use super::*;

    /// The calls that start steps, of some that come 1 ms apart. `f/3` has three inputs.
    fn steps(calls: &str) -> Vec<&str> {
        let (mut training, mut names) = (Training::default(), Names::default());
        let is_step = |&(index, call): &(usize, &str)| {
            let (text, inputs) = call.split_once('/').unwrap_or((call, "0"));
            let (name, inputs) = (names.intern(text), inputs.parse().unwrap());
            let known = (text, text == "one_step_on_data");
            training.is_step(Function { name, inputs }, known, index as i64 * 1_000_000)
        };
        let calls = calls.split_whitespace().enumerate();
        calls.filter(is_step).map(|it| it.1).collect()
    }

    #[test]
    fn a_turn_of_the_loop_gives_one_step() {
        for (turn, function, missed) in [
            ("train_step ", "train_step", 0),
            ("augment train_step compute_metrics ", "train_step", 0),
            ("f ", "f", 5),
            ("augment step ", "step", 2),
            ("augment augment forward ", "forward", 2),
            ("grads grads grads grads apply ", "apply", 2),
            ("predict ", "predict", 11),
        ] {
            let calls = format!("create_train_state {}", turn.repeat(20));
            assert_eq!(steps(&calls), vec![function; 20 - missed], "{turn}");
        }
    }

    #[test]
    fn a_function_that_sets_training_up_gives_way() {
        let calls = format!("make_train_state {}", "update ".repeat(20));
        assert_eq!(steps(&calls)[1..], ["update"; 9]);
    }

    #[test]
    fn what_is_called_now_and_then_starts_no_step() {
        let epoch = "f ".repeat(10) + "summarise " + &"eval_step ".repeat(100);
        assert_eq!(steps(&epoch.repeat(5)), ["f"; 45]);
    }

    #[test]
    fn keras_trains_with_more_inputs_than_it_evaluates_with() {
        let [train, test] = ["one_step_on_data/20 ", "one_step_on_data/9 "];
        let epochs = (train.repeat(5) + &test.repeat(100)).repeat(2);
        assert_eq!(steps(&epochs), [train.trim(); 10]);
        assert_eq!(steps(&format!("{test}{epochs}"))[1..], [train.trim(); 10]);
    }

    #[test]
    fn the_choice_follows_a_job_that_moves_on() {
        let calls = "pretrain ".repeat(9) + &"finetune ".repeat(100);
        assert_eq!(steps(&calls).last(), Some(&"finetune"));
    }
}
