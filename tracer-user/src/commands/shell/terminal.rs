//! The prompt, with its line editor and history.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};
use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;
use rustyline::{Behavior, CompletionType, Config};
use tracer_capture::say;

use super::completion::Completion;
use super::{Shell, ctrl_c};

type Editor = rustyline::Editor<Completion, FileHistory>;

const HISTORY_ENTRIES: usize = 1000;

pub fn converse(shell: &mut Shell) -> Result<()> {
    let config = Config::builder()
        .completion_type(CompletionType::List)
        .max_history_size(HISTORY_ENTRIES)?
        // The prompt stays out of results that are redirected.
        .behavior(Behavior::PreferTerm);
    let mut editor = Editor::with_config(config.build()).context("cannot use this terminal")?;
    editor.set_helper(Some(Completion::new(shell.session.names()?)));
    ctrl_c::catch()?;
    let mut history = history_file();
    if let Some(file) = &history {
        // There is none at first, and any other trouble is reported when it is written.
        let _ = editor.load_history(file);
    }
    say("end a statement with `;`. Tab completes names, .help says more, and Ctrl-D leaves");

    // All the lines of a statement are one entry of the history.
    let mut entry = String::new();
    while !shell.has_quit {
        if let Some(completion) = editor.helper_mut() {
            completion.earlier_lines.clone_from(&shell.unfinished);
        }
        let is_fresh = shell.unfinished.is_empty();
        let typed = match editor.readline(if is_fresh { "sql> " } else { "...> " }) {
            Ok(typed) => typed,
            Err(ReadlineError::Interrupted) => {
                shell.unfinished.clear();
                entry.clear();
                continue;
            }
            Err(ReadlineError::Eof) if is_fresh => break,
            Err(ReadlineError::Eof) => {
                say("warning: the last statement had no `;`, and was not run");
                break;
            }
            Err(error) => return Err(error).context("cannot read from the terminal"),
        };
        ctrl_c::forget();
        // Pasted text, and an entry of the history, come as several lines at once.
        for line in typed.lines() {
            if !shell.has_quit {
                shell.take(line)?;
            }
            if ctrl_c::was_pressed() {
                shell.unfinished.clear();
                break;
            }
        }
        entry.extend([&typed, "\n"]);
        if shell.unfinished.is_empty() {
            editor.add_history_entry(std::mem::take(&mut entry).trim())?;
            save(&mut editor, &mut history);
        }
    }
    Ok(())
}

fn history_file() -> Option<PathBuf> {
    let chosen = env::var_os("XDG_STATE_HOME").map(PathBuf::from);
    let usual = || Some(env::home_dir()?.join(".local/state"));
    let state = chosen.filter(|path| path.is_absolute()).or_else(usual)?;
    Some(state.join("systrace/sql_history"))
}

/// Appends, as other shells may be open. After one failure it gives the file up.
fn save(editor: &mut Editor, history: &mut Option<PathBuf>) {
    let Some(file) = history else { return };
    let made = file.parent().map_or(Ok(()), fs::create_dir_all);
    let saved = (made.map_err(ReadlineError::Io)).and_then(|()| editor.append_history(file));
    if let Err(cause) = saved {
        say(&format!(
            "warning: cannot keep the history in {file:?}: {cause}; \
             set XDG_STATE_HOME to a folder that you can write"
        ));
        *history = None;
    }
}
