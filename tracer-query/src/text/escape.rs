//! Makes text from a job or a user safe to show in a terminal and to paste into a shell.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::fmt::Write;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Replaces each character that a terminal would act on with an escape such as `\n` or `\u{1b}`.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_control) {
        return Cow::Borrowed(text);
    }
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if is_control(c) {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    Cow::Owned(safe)
}

/// Besides C0 and C1: Unicode's line separators, and the marks that reorder the rest of a line.
fn is_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `path` as one shell word that no command takes for an option.
pub fn shell_word(path: &Path) -> String {
    match path.as_os_str().as_bytes().starts_with(b"-") {
        true => shell_quoted(Path::new(".").join(path).as_os_str()),
        false => shell_quoted(path.as_os_str()),
    }
}

pub fn shell_quoted(word: &OsStr) -> String {
    let bytes = word.as_bytes();
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-./+,:@".contains(byte);
    match word.to_str() {
        Some(text) if !text.is_empty() && bytes.iter().all(is_plain) => text.to_owned(),
        Some(text) if !text.contains(is_control) => format!("'{}'", text.replace('\'', r"'\''")),
        _ => {
            let mut word = String::from("$'");
            for byte in bytes {
                if is_plain(byte) {
                    word.push(char::from(*byte));
                } else {
                    write!(word, r"\x{byte:02x}").expect("a string takes any text");
                }
            }
            word + "'"
        }
    }
}

/// Writes JSON text with escapes for what JSON allows bare, but a terminal or a page acts on.
pub fn write_inert_json(json: &str, out: &mut impl io::Write) -> io::Result<()> {
    let mut written = 0;
    for (at, found) in json.match_indices(|c| c >= '\x7f' || c == '/') {
        let escape = match found {
            "/" if json[..at].ends_with('<') => r"\/".to_owned(),
            _ if printable(found) == found => continue,
            _ => found
                .encode_utf16()
                .map(|c| format!(r"\u{c:04x}"))
                .collect(),
        };
        write!(out, "{}{escape}", &json[written..at])?;
        written = at + found.len();
    }
    out.write_all(&json.as_bytes()[written..])
}
