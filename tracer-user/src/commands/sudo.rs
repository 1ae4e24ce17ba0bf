//! The command that runs this one again as root. sudo does not search a virtual environment.

use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use nix::unistd::geteuid;
use tracer_capture::say;
use tracer_query::text::shell_quoted;

/// `output` is the trace that this command may have made, which the next could not replace.
pub fn advise(output: Option<&Path>) {
    let Some(program) = env::current_exe().ok().filter(|_| !geteuid().is_root()) else {
        return;
    };
    let mut arguments = Vec::from_iter(env::args_os().skip(1));
    if let Some(taken) = output.filter(|it| it.exists()) {
        replace_output(&mut arguments, taken, &free_path_beside(taken));
    }
    let command = command(&program, &arguments);
    say(&format!("for root's rights, run:\n  {command}"));
}

fn command(program: &Path, arguments: &[OsString]) -> String {
    let mut ours = arguments.iter().take_while(|it| *it != "--");
    // An object store's credentials are in the environment.
    let has_url = ours.any(|it| it.to_string_lossy().contains("://"));
    let sudo = if has_url { "sudo -E" } else { "sudo" };
    let words = std::iter::once(program.as_os_str()).chain(arguments.iter().map(|it| &**it));
    format!(
        "{sudo} {}",
        Vec::from_iter(words.map(shell_quoted)).join(" ")
    )
}

fn free_path_beside(taken: &Path) -> PathBuf {
    let stem = taken.components().as_path().as_os_str();
    let numbered = |number| [stem, format!("-{number}").as_ref()].join("".as_ref());
    let mut paths = (2_u64..).map(numbered).map(PathBuf::from);
    paths
        .find(|it| !it.exists())
        .expect("the numbers are endless")
}

fn replace_output(arguments: &mut [OsString], old: &Path, new: &Path) {
    let (old, new) = (old.as_os_str().as_bytes(), new.as_os_str().as_bytes());
    let is_option = |word: &[u8]| matches!(word, b"-o" | b"-vo" | b"--output");
    let mut is_value = false;
    for argument in arguments.iter_mut().take_while(|it| *it != "--") {
        let word = argument.as_bytes();
        if let Some(prefix) = word.strip_suffix(old)
            && (is_value || is_option(prefix.strip_suffix(b"=").unwrap_or(prefix)))
        {
            return *argument = OsString::from_vec([prefix, new].concat());
        }
        is_value = is_option(word);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<OsString> {
        line.split(' ').map(OsString::from).collect()
    }

    #[test]
    fn the_command_names_the_binary_in_full_and_keeps_every_word() {
        let command = |line| command(Path::new("/my env/systrace"), &words(line));
        assert_eq!(
            command("-o t -- sh -c $HOME s3://data"),
            "sudo '/my env/systrace' -o t -- sh -c '$HOME' s3://data"
        );
        assert!(command("--pid 7 -o s3://b/t").starts_with("sudo -E '/my env/systrace' --pid 7"));
    }

    #[test]
    fn only_the_output_is_renamed() {
        for (before, after) in [
            ("--pid 7 -o 7", "--pid 7 -o new"),
            ("--output=7 --pid 7", "--output=new --pid 7"),
            ("-p7 -o7", "-p7 -onew"),
            ("--pid=7 --output 7", "--pid=7 --output new"),
            ("--output 7 -- job -o 7", "--output new -- job -o 7"),
        ] {
            let mut arguments = words(before);
            replace_output(&mut arguments, Path::new("7"), Path::new("new"));
            assert_eq!(arguments, words(after));
        }
    }
}
