//! What a comparison shows, and its layout for a terminal. `markdown` has the other layout.

use std::fmt::{self, Display, Formatter};
use std::iter::once;

use tracer_query::text::table::{Column, align};
use tracer_query::text::{elide, paragraph, printable};

use super::Gate;

pub(super) const NAME_COLUMNS: usize = 36;
pub(super) const HEADINGS: [&str; 6] = ["A", "B", "Change", "", "Noise", ""];

/// The name, A, B, the change, its share, the noise and a remark.
pub(super) type Line = [String; 7];

/// Its `Display` is safe for a terminal, and leaves the gate and the warnings to stderr.
pub struct DiffPage<'a> {
    pub(super) conclusion: &'a str,
    pub gate: Option<&'a Gate>,
    pub warnings: &'a [String],
    /// A and B, each as its name and how it was recorded.
    pub(super) sides: [(&'a str, String); 2],
    pub(super) sections: Vec<Section>,
    pub(super) notes: &'a [String],
}

pub(super) struct Section {
    pub(super) title: &'static str,
    pub(super) lines: Vec<Line>,
    /// What the lines leave out.
    pub(super) footer: Option<String>,
}

impl Section {
    pub(super) fn new(title: &'static str, lines: impl IntoIterator<Item = Line>) -> Self {
        Self {
            title,
            lines: Vec::from_iter(lines),
            footer: None,
        }
    }
}

impl Display for DiffPage<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", paragraph("", self.conclusion))?;
        for (label, (name, facts)) in ["A", "B"].iter().zip(&self.sides) {
            writeln!(f, "{label}  {}\n   {}", printable(name), printable(facts))?;
        }
        self.sections.iter().try_for_each(|it| it.fmt(f))?;
        if !self.notes.is_empty() {
            writeln!(f)?;
        }
        (self.notes.iter()).try_for_each(|note| f.write_str(&paragraph("", note)))
    }
}

impl Display for Section {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let [a, b, change, share, noise] = [8, 8, 9, 7, 9].map(|width| Column::right(1, width));
        let (name, remark) = (Column::left(0, NAME_COLUMNS), Column::left(2, 0));
        let heading = Vec::from_iter(once(self.title).chain(HEADINGS).map(str::to_owned));
        let lines = self.lines.iter().map(|it| {
            let name = elide(&format!("  {}", printable(&it[0])), NAME_COLUMNS);
            [&[name], &it[1..]].concat()
        });
        let columns = [name, a, b, change, share, noise, remark];
        write!(f, "\n{}", align(&columns, once(heading).chain(lines)))?;
        (self.footer.iter()).try_for_each(|footer| writeln!(f, "  {footer}"))
    }
}
