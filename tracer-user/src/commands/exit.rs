//! How a command's outcome becomes the exit status.

use std::io::{self, ErrorKind};
use std::process::ExitCode;

use anyhow::Result;
use tracer_capture::say;

pub const BAD_USAGE: u8 = 2;

/// For the commands that print. A closed pipe means that `head` has had all that it wants.
pub fn conclude(printed: Result<()>) -> ExitCode {
    let closed = |error: &anyhow::Error| {
        let mut causes = error
            .chain()
            .filter_map(|it| it.downcast_ref::<io::Error>());
        causes.any(|cause| cause.kind() == ErrorKind::BrokenPipe)
    };
    match printed {
        Err(error) if !closed(&error) => fail(&error),
        _ => ExitCode::SUCCESS,
    }
}

pub fn fail(error: &anyhow::Error) -> ExitCode {
    say(&format!("error: {error:#}"));
    ExitCode::FAILURE
}
