//! Fits printable text into terminal columns.

use textwrap::{Options, WordSplitter};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::escape::printable;

pub const PAGE_COLUMNS: usize = 100;

/// `text`, less its middle if it is wider than `columns`. Names tend to differ at their ends.
pub fn elide(text: &str, columns: usize) -> String {
    if text.width() <= columns {
        return text.to_owned();
    }
    let room = columns.saturating_sub(1);
    let head = &text[..bytes_within(text.chars(), room - room / 3)];
    let tail = &text[text.len() - bytes_within(text.chars().rev(), room / 3)..];
    format!("{head}…{tail}")
}

/// Lines of a page: `text` after `lead`, and its other lines indented as far. A word that is too
/// long stays whole, as it may be a path to copy.
pub fn paragraph(lead: &str, text: &str) -> String {
    let blank = " ".repeat(lead.width());
    let options = Options::new(PAGE_COLUMNS)
        .initial_indent(lead)
        .subsequent_indent(&blank)
        .word_splitter(WordSplitter::NoHyphenation)
        .break_words(false);
    textwrap::fill(&printable(text), options) + "\n"
}

fn bytes_within(chars: impl Iterator<Item = char>, columns: usize) -> usize {
    let mut used = 0;
    let fitting = chars.take_while(|c| {
        used += c.width().unwrap_or(0);
        used <= columns
    });
    fitting.map(char::len_utf8).sum()
}
