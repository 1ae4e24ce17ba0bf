//! Lays a comparison out for a pull request's comment.
//!
//! A backslash does not keep GitHub from notifying `@name`, or from linking `#12` or an address.
//! Only a code span does. So whatever is not plainly a word or a figure goes into one.

use std::fmt::{self, Display, Formatter};

use tracer_query::text::{elide, printable};

use super::layout::{DiffPage, HEADINGS, Section};

/// The other tables are folded away.
const OPEN_SECTIONS: usize = 2;
/// These keep the whole under the 65,536 characters that GitHub takes.
const NAME_COLUMNS: usize = 60;
const PARAGRAPH_COLUMNS: usize = 1500;

impl DiffPage<'_> {
    /// GitHub's dialect. It has the gate's decision and the warnings too.
    pub fn markdown(&self) -> impl Display {
        fmt::from_fn(|f| self.write_markdown(f))
    }

    fn write_markdown(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n", prose(self.conclusion))?;
        if let Some(gate) = self.gate {
            let (first, rest) = gate.reason.split_at(gate.reason.ceil_char_boundary(1));
            writeln!(f, "**{}.**\n", prose(&(first.to_uppercase() + rest)))?;
        }
        for warning in self.warnings {
            writeln!(f, "> **Warning:** {}.\n", prose(warning))?;
        }
        for (label, (name, facts)) in ["A", "B"].iter().zip(&self.sides) {
            let name = code(&elide(&printable(name), 4 * NAME_COLUMNS));
            writeln!(f, "- **{label}** is {name}: {}", prose(facts))?;
        }
        let (open, folded) = (self.sections).split_at(OPEN_SECTIONS.min(self.sections.len()));
        open.iter().try_for_each(|it| table(f, it))?;
        if !folded.is_empty() {
            writeln!(f, "\n<details><summary>More tables</summary>")?;
            folded.iter().try_for_each(|it| table(f, it))?;
            writeln!(f, "\n</details>")?;
        }
        (self.notes.iter()).try_for_each(|note| writeln!(f, "\n{}", prose(note)))
    }
}

fn table(f: &mut Formatter<'_>, section: &Section) -> fmt::Result {
    writeln!(f, "\n| {} | {} |", section.title, HEADINGS.join(" | "))?;
    writeln!(f, "|:--|--:|--:|--:|--:|--:|:--|")?;
    for line in &section.lines {
        writeln!(f, "| {} |", line.each_ref().map(|it| cell(it)).join(" | "))?;
    }
    (section.footer.iter()).try_for_each(|footer| writeln!(f, "| *{footer}* | | | | | | |"))
}

fn cell(text: &str) -> String {
    let name = text.trim_start_matches(' ');
    let indent = if name == text { "" } else { "&emsp;" };
    let name = elide(&printable(name), NAME_COLUMNS);
    if name.split(' ').all(is_plain) {
        return format!("{indent}{name}");
    }
    // Parsers differ over a pipe inside a span, if a backslash comes before it.
    let spans = Vec::from_iter(name.split('|').map(code));
    format!("{indent}{}", spans.join(r"\|"))
}

/// For text that starts with a word of ours, as one such as `-` would start a list.
fn prose(text: &str) -> String {
    let text = elide(&printable(text), PARAGRAPH_COLUMNS);
    let words = text.split(' ').map(|word| {
        let inner = word.trim_start_matches('(');
        let core = inner.trim_end_matches([',', '.', ';', ':', ')']);
        let (before, after) = (&word[..word.len() - inner.len()], &inner[core.len()..]);
        match is_plain(word) {
            true => word.to_owned(),
            false => format!("{before}{}{after}", code(core)),
        }
    });
    Vec::from_iter(words).join(" ")
}

fn is_plain(word: &str) -> bool {
    let word = word.trim_start_matches('(');
    let word = word.trim_end_matches([',', '.', ';', ':', ')']);
    let is_figure = word
        .chars()
        .all(|it| it.is_ascii_digit() || "+-±×→%.,".contains(it));
    // With a dot it could be an address, and with a hyphen and a number an issue.
    let has_only = |more: fn(char) -> bool| {
        (word.chars()).all(|it| it.is_alphabetic() || it == '\'' || more(it))
    };
    is_figure || has_only(|it| it.is_ascii_digit()) || has_only(|it| it == '-')
}

fn code(text: &str) -> String {
    if text.is_empty() {
        return String::new();
    }
    let longest_run = text.split(|it| it != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest_run + 1);
    let is_padded = longest_run > 0 || text.starts_with(' ') && !text.trim().is_empty();
    let pad = if is_padded { " " } else { "" };
    format!("{fence}{pad}{text}{pad}{fence}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_own_sentences_stay_as_they_are() {
        let ours = "B's step takes 1,033.8 µs (+693.9%; 95% interval -5.4% to ×30): a warm-up.";
        assert_eq!(prose(ours), ours);
        assert_eq!(cell("slower, calls 2 → 3.5"), "slower, calls 2 → 3.5");
    }

    #[test]
    fn what_a_forge_would_act_on_is_code() {
        for name in [
            "@team", "#12", "GH-12", "www.a.io", "a@b.io", ":tada", "*a*", "<b>", "$x$", "&amp",
        ] {
            assert_eq!(
                prose(&format!("It is ({name}).")),
                format!("It is (`{name}`).")
            );
            assert_eq!(cell(&format!("a {name}")), format!("`a {name}`"));
        }
    }

    #[test]
    fn a_name_cannot_leave_its_span_or_its_cell() {
        assert_eq!(cell("`a``"), "``` `a`` ```");
        assert_eq!(cell(r"a\||b"), r"`a\`\|\|`b`");
        assert_eq!(cell("a\nb"), r"`a\nb`");
    }
}
