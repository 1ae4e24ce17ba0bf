//! What a capture says on stderr: messages, and one line of live progress on a terminal.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use indicatif::{HumanBytes, HumanCount, ProgressBar, ProgressDrawTarget, ProgressStyle};
use tracer_store::Progress;

static HAS_ADVISED_SUDO: AtomicBool = AtomicBool::new(false);

pub struct Console {
    bar: ProgressBar,
    /// Messages that wait for the screen to be free.
    held: Option<Vec<String>>,
    voice: Voice,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Voice {
    Alone,
    /// One of several. Its messages are held for as long as it has no rank.
    Among(Option<i32>),
}

impl Console {
    pub fn new(show_progress: bool) -> Self {
        let target = if show_progress {
            ProgressDrawTarget::stderr_with_hz(8)
        } else {
            ProgressDrawTarget::hidden()
        };
        let style = ProgressStyle::with_template("{spinner} {wide_msg}");
        let style = style.expect("the template is valid");
        let bar = ProgressBar::with_draw_target(None, target).with_style(style);
        Self {
            bar,
            held: None,
            voice: Voice::Alone,
        }
    }

    pub fn of_several() -> Self {
        let mut console = Self::new(false);
        (console.voice, console.held) = (Voice::Among(None), Some(Vec::new()));
        console
    }

    pub fn speak_for(&mut self, rank: Option<i32>) {
        if rank.is_none() {
            self.bar.finish_and_clear();
        }
        if let Voice::Among(own) = &mut self.voice {
            *own = rank;
            let held = std::mem::replace(&mut self.held, rank.is_none().then(Vec::new));
            held.iter().flatten().for_each(|message| self.say(message));
        }
    }

    pub fn announce(&mut self, pid: u32, until: &str) {
        let rank = match self.voice {
            Voice::Among(Some(rank)) => format!("rank {rank}, "),
            _ => String::new(),
        };
        self.put(&format!("recording {rank}process {pid} {until}"));
    }

    /// What several ranks have to say, only the first says.
    pub fn say(&mut self, message: &str) {
        static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
        match self.voice {
            Voice::Alone | Voice::Among(None) => self.put(message),
            Voice::Among(Some(rank))
                if SAID
                    .lock()
                    .is_ok_and(|mut it| it.insert(message.to_owned())) =>
            {
                self.put(&format!("{message} (first seen on rank {rank})"));
            }
            Voice::Among(Some(_)) => {}
        }
    }

    fn put(&mut self, message: &str) {
        match &mut self.held {
            Some(held) => held.push(message.to_owned()),
            None => self.bar.suspend(|| say(message)),
        }
    }

    /// Leaves the terminal to a viewer. With `holds`, messages wait until this is dropped.
    pub fn give_way(&mut self, holds: bool) {
        self.bar.finish_and_clear();
        self.bar = ProgressBar::hidden();
        self.held = holds.then(Vec::new);
    }

    pub fn status(&self, status: impl Into<String>) {
        self.bar.set_message(status.into());
        self.bar.tick();
    }

    pub fn progress(&self, elapsed: Duration, so_far: &Progress) {
        let counts = [
            (so_far.steps, "steps"),
            (so_far.ops, "ops"),
            (so_far.calls, "CUDA calls"),
            (so_far.kernels, "kernels"),
            (so_far.lost, "lost"),
        ];
        let counts = counts.iter().filter(|(count, _)| *count > 0);
        let counts = counts.map(|(count, what)| format!("{} {what}, ", HumanCount(*count)));
        self.status(format!(
            "{:.1} s: {}{} written",
            elapsed.as_secs_f64(),
            counts.collect::<String>(),
            HumanBytes(so_far.bytes)
        ));
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
        if self.voice == Voice::Alone {
            self.held.iter().flatten().for_each(|message| say(message));
        }
    }
}

/// Whether any message has given sudo as its remedy.
pub fn has_advised_sudo() -> bool {
    HAS_ADVISED_SUDO.load(Ordering::Relaxed)
}

/// Messages quote the job's paths and arguments, which must not drive the terminal. A closed
/// stderr is no reason to abandon a capture.
pub fn say(message: &str) {
    use std::io::Write;
    HAS_ADVISED_SUDO.fetch_or(message.contains("with sudo"), Ordering::Relaxed);
    let mut line = String::from("systrace: ");
    for character in message.chars() {
        if character.is_control() && character != '\n' {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line.push('\n');
    let _ = std::io::stderr().write_all(line.as_bytes());
}
