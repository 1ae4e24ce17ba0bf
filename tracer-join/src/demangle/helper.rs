//! Demangles in another process, which can be cut short.
//!
//! The parser backtracks, so a name of 300 bytes can take it hours and gigabytes. Names come from
//! the job, or from other people's files.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{self, Child, ChildStdout, Command, Stdio};
use std::sync::{Mutex, PoisonError};
use std::{env, ptr};

use super::demangle_here;

const PROGRAM_NAME: &str = "systrace-demangler";
/// Of CPU time, so a busy machine changes no answer. Real names take under a hundredth of it.
const LIMIT_US: libc::suseconds_t = 200_000;
/// After this many names that ended a helper, all stay mangled.
const MAX_ENDINGS: u32 = 20;

static STATE: Mutex<State> = Mutex::new(State {
    has_program: false,
    helper: None,
    endings: 0,
});

struct State {
    has_program: bool,
    helper: Option<Helper>,
    endings: u32,
}

/// Has names demangled by a second run of this program. Call it first in `main`: in that second
/// run, it does not return.
pub fn use_helper() {
    if env::args_os().next().is_some_and(|it| it == PROGRAM_NAME) {
        process::exit(serve().map_or(1, |()| 0));
    }
    let mut state = STATE.lock().unwrap_or_else(PoisonError::into_inner);
    state.has_program = true;
}

pub fn demangle(name: &str, is_bare: bool) -> Option<String> {
    let mut state = STATE.lock().unwrap_or_else(PoisonError::into_inner);
    if state.endings >= MAX_ENDINGS {
        return None;
    }
    if state.has_program && state.helper.is_none() {
        state.helper = Helper::start().ok();
        state.has_program = state.helper.is_some();
    }
    let Some(helper) = &mut state.helper else {
        drop(state);
        return demangle_here(name, is_bare);
    };
    helper.ask(name, is_bare).unwrap_or_else(|_| {
        state.helper = None;
        state.endings += 1;
        None
    })
}

/// One line of JSON a question, and one an answer. It ends when its input does.
fn serve() -> io::Result<()> {
    let mut answers = io::stdout().lock();
    for line in io::stdin().lines() {
        let (name, is_bare): (String, bool) = serde_json::from_str(&line?)?;
        let time = |tv_usec| libc::timeval { tv_sec: 0, tv_usec };
        let limit = libc::itimerval {
            it_interval: time(0),
            it_value: time(LIMIT_US),
        };
        // SAFETY: no handler is set, and the pointer is to a live value.
        unsafe {
            libc::signal(libc::SIGPROF, libc::SIG_DFL);
            libc::setitimer(libc::ITIMER_PROF, &limit, ptr::null_mut());
        }
        let answer = serde_json::to_string(&demangle_here(&name, is_bare))?;
        answers.write_all((answer + "\n").as_bytes())?;
    }
    Ok(())
}

struct Helper {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Helper {
    fn start() -> io::Result<Self> {
        let mut process = Command::new("/proc/self/exe")
            .arg0(PROGRAM_NAME)
            // Out of the reach of Ctrl-C, after which there are still names to store.
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        let answers = BufReader::new(process.stdout.take().expect("it is piped"));
        let mut helper = Self { process, answers };
        // Where the loader was run by hand, that is the program, and it gives no answer.
        helper.ask("_Z1fv", false)?;
        Ok(helper)
    }

    fn ask(&mut self, name: &str, is_bare: bool) -> io::Result<Option<String>> {
        let question = serde_json::to_string(&(name, is_bare))? + "\n";
        let questions = self.process.stdin.as_mut().expect("it is piped");
        questions.write_all(question.as_bytes())?;
        let mut answer = String::new();
        self.answers.read_line(&mut answer)?;
        Ok(serde_json::from_str(&answer)?)
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}
