//! The `systrace` command.

mod cli;
mod commands;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use tracer_capture::caller::Caller;
use tracer_capture::{has_advised_sudo, say};

use crate::cli::{Cli, Command};
use crate::commands::exit::{BAD_USAGE, conclude, fail};

fn main() -> ExitCode {
    tracer_join::demangle::use_helper();
    let command = match Cli::try_parse() {
        Ok(cli) => cli.into_command(),
        Err(error) if error.to_string().starts_with("error:") => {
            say(error.to_string().trim_end());
            return ExitCode::from(BAD_USAGE);
        }
        Err(help) => help.exit(),
    };
    // SAFETY: no thread has been started.
    if let Err(error) = unsafe { Caller::assume() } {
        return fail(&error);
    }
    let traces = matches!(command, Command::Record(_) | Command::Top(_));
    let mut output = None;
    let status = match command {
        Command::Record(it) => {
            output = Some(it.output.clone());
            commands::record::run(&it).unwrap_or_else(|error| fail(&error))
        }
        Command::Top(it) => conclude(commands::top::run(&it)),
        Command::Import(it) => conclude(commands::import::run(&it)),
        Command::Report(it) => conclude(commands::report::run(&it)),
        Command::Sql(it) => conclude(commands::sql::run(&it)),
        Command::Diff(it) => commands::diff::run(&it).unwrap_or_else(|error| fail(&error)),
        Command::Upload(it) => conclude(commands::upload::run(&it)),
        Command::Export(it) => conclude(commands::export::run(&it)),
        Command::Doctor(it) => commands::doctor::run(&it).unwrap_or_else(|error| fail(&error)),
        Command::Completions(it) => conclude(commands::manual::completions(&it, Cli::command())),
        Command::Man => conclude(commands::manual::man_page(Cli::command())),
    };
    if traces && has_advised_sudo() {
        commands::sudo::advise(output.as_deref());
    }
    status
}
