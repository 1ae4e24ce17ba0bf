//! Verdicts, summaries, pages and diffs.
