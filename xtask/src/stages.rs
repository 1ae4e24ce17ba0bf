//! Running the stages of a task. One that fails does not stop the others, so that one run shows
//! everything to mend.

use std::io::{self, Seek};
use std::process::Command;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::command::Run;

pub type Stage<'a> = (&'a str, Command);

/// Linux shares the cores among sessions before it looks at a process's own priority.
const YIELDING: &str = r#"(echo 19 >/proc/self/autogroup) 2>/dev/null; exec chrt --idle 0 "$@""#;

pub fn run_stages<'a>(stages: impl IntoIterator<Item = Stage<'a>>) -> Result<()> {
    report(&run_side_by_side(stages.into_iter().collect(), Vec::new()))
}

pub fn report(failed: &[&str]) -> Result<()> {
    ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
    Ok(())
}

/// Runs each list in order, and all lists at once. Returns the stages that failed.
///
/// The output of a stage `beside` the main ones is held back until it ends.
pub fn run_side_by_side<'a>(main: Vec<Stage<'a>>, beside: Vec<Vec<Stage<'a>>>) -> Vec<&'a str> {
    thread::scope(|scope| {
        let start = |stages| scope.spawn(|| run_in_order(stages, run_held_back));
        let others: Vec<_> = beside.into_iter().map(start).collect();
        let mut failed = run_in_order(main, Command::run);
        for other in others {
            failed.extend(other.join().unwrap_or(vec!["xtask itself"]));
        }
        failed
    })
}

/// The same command, which gets only the CPU time that nothing else wants.
pub fn at_lowest_priority(command: &Command) -> Command {
    // Ctrl-C does not reach a new session, so it ends with this process instead.
    let mut yielding = Command::new("setpriv");
    yielding
        .args(["--pdeathsig", "TERM", "setsid", "sh", "-c", YIELDING, "sh"])
        .arg(command.get_program())
        .args(command.get_args());
    if let Some(folder) = command.get_current_dir() {
        yielding.current_dir(folder);
    }
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => yielding.env(name, value),
            None => yielding.env_remove(name),
        };
    }
    yielding
}

fn run_in_order(stages: Vec<Stage<'_>>, run: fn(&mut Command) -> Result<()>) -> Vec<&str> {
    let mut failed = Vec::new();
    for (stage, mut command) in stages {
        eprintln!("xtask: {stage}");
        let start = Instant::now();
        let outcome = run(&mut command);
        eprintln!("xtask: {stage} took {} s", start.elapsed().as_secs());
        if let Err(error) = outcome {
            eprintln!("xtask: {stage}: {error:#}");
            failed.push(stage);
        }
    }
    failed
}

fn run_held_back(command: &mut Command) -> Result<()> {
    let mut output = tempfile::tempfile()?;
    let outcome = command
        .stdout(output.try_clone()?)
        .stderr(output.try_clone()?)
        .run();
    output.rewind()?;
    io::copy(&mut output, &mut io::stderr().lock())?;
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_failed_stage_is_named() {
        let stages = [("a", "false"), ("b", "true"), ("c", "/no/such/program")];
        let error = run_stages(stages.map(|(stage, program)| (stage, Command::new(program))));
        assert_eq!(error.unwrap_err().to_string(), "failed: a, c");
    }

    #[test]
    fn a_stage_beside_the_main_ones_keeps_its_environment_and_its_failure() {
        let exit_with = |status| {
            let mut command = Command::new("sh");
            command
                .args(["-c", "exit ${STATUS:-1}"])
                .env("STATUS", status);
            at_lowest_priority(&command)
        };
        let beside = vec![vec![("a", exit_with("3")), ("b", exit_with("0"))]];
        assert_eq!(run_side_by_side(Vec::new(), beside), ["a"]);
    }
}
