//! `systrace completions` and `systrace man`, both made from the command line's own definition.

use std::io::{self, Write};

use anyhow::Result;
use clap::{Args, Command};
use clap_complete::Shell;
use clap_mangen::Man;

const EXIT_STATUS: &str = ".SH \"EXIT STATUS\"
0 for success, 1 for failure, 2 for bad usage, and 3 for a regression under
.BR \"diff \\-\\-fail\\-over\" .
A launched command's own status is passed on.
";

#[derive(Args)]
pub struct Completions {
    shell: Shell,
}

pub fn completions(arguments: &Completions, mut cli: Command) -> Result<()> {
    // The generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut cli, "systrace", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

/// One page, with a section for each subcommand.
pub fn man_page(cli: Command) -> Result<()> {
    let mut cli = cli.disable_help_subcommand(true);
    cli.build();
    let (top, out) = (Man::new(cli.clone()), &mut io::stdout().lock());
    top.render_title(out)?;
    top.render_name_section(out)?;
    writeln!(
        out,
        ".SH SYNOPSIS\n.B systrace\n[\\fICOMMAND\\fR] [\\fIOPTIONS\\fR]"
    )?;
    for command in cli.get_subcommands() {
        let (name, about) = (command.get_name(), command.get_about().unwrap_or_default());
        writeln!(out, ".SH {}\n{about}.\n.PP", name.to_uppercase())?;
        let (man, mut sections) = (Man::new(command.clone()), Vec::new());
        man.render_synopsis_section(&mut sections)?;
        man.render_options_section(&mut sections)?;
        let lines = str::from_utf8(&sections)?.lines();
        for line in lines.filter(|it| !it.starts_with(".SH")) {
            writeln!(out, "{line}")?;
        }
    }
    let examples = cli.get_after_help().unwrap_or_default().to_string();
    writeln!(out, ".SH EXAMPLES\n.nf")?;
    for example in examples.lines().skip(1) {
        writeln!(out, "{}", example.trim().replace('-', "\\-"))?;
    }
    Ok(write!(out, ".fi\n{EXIT_STATUS}")?)
}
