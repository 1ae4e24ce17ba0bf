//! `systrace top`.

mod choose;
mod plain;
mod screen;
mod terminal;

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use tracer_capture::{Level, Options};
use tracer_process::{job, platform};

use self::plain::Plain;
use self::screen::Screen;
use super::units::parse_duration;

#[derive(Args)]
pub struct Top {
    /// Watch this running process [default: choose among those with PyTorch or CUDA]
    #[arg(short, long, value_parser = clap::value_parser!(u32).range(1..))]
    pid: Option<u32>,
    /// Stop after this long, such as 10s or 2m [default: at q, Ctrl-C or the job's exit]
    #[arg(short, long, value_parser = parse_duration, allow_hyphen_values = true)]
    duration: Option<Duration>,
    /// How much to watch: minimal slows the job least, and tells fewest causes apart
    #[arg(long, value_enum, default_value_t = Level::Standard)]
    level: Level,
    /// Load nothing into the job: show steps and the host, but no device activity
    #[arg(long)]
    no_inject: bool,
}

pub fn run(top: &Top) -> Result<()> {
    ensure!(
        !(top.no_inject && top.level == Level::Full),
        "--level full runs inside the job: leave out --no-inject"
    );
    platform::check()?;
    let is_interactive = io::stdin().is_terminal() && io::stdout().is_terminal();
    let pid = match top.pid {
        Some(pid) => pid,
        None => {
            let candidates = job::candidates()?;
            if !is_interactive {
                return choose::print(&candidates);
            }
            match choose::ask(&candidates)? {
                Some(pid) => pid,
                None => return Ok(()),
            }
        }
    };
    let options = Options {
        level: top.level,
        duration: top.duration,
        inject: !top.no_inject,
        ..Options::default()
    };
    match is_interactive {
        true => tracer_capture::watch(pid, &options, &mut Screen::default()),
        false => tracer_capture::watch(pid, &options, &mut Plain),
    }
}
