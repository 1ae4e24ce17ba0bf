//! Numbers as people read them.

use bytesize::ByteSize;

/// To three significant digits, in the largest unit that leaves a whole part.
pub fn duration(ns: f64) -> String {
    let seconds = (ns / 1e9).round() as i64;
    if seconds >= 3600 {
        return format!("{} h {} min", seconds / 3600, seconds / 60 % 60);
    }
    if seconds >= 1000 {
        return format!("{} min {} s", seconds / 60, seconds % 60);
    }
    // The bounds are where rounding would add a fourth digit.
    let (value, unit) = match ns {
        ..999.5 => return format!("{ns:.0} ns"),
        ..999.5e3 => (ns / 1e3, "µs"),
        ..999.5e6 => (ns / 1e6, "ms"),
        _ => (ns / 1e9, "s"),
    };
    let decimals = match value {
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    format!("{value:.decimals$} {unit}")
}

pub fn count(number: i64) -> String {
    let mut text = number.to_string();
    let first_digit = usize::from(number < 0);
    let mut at = text.len();
    while at > first_digit + 3 {
        at -= 3;
        text.insert(at, ',');
    }
    text
}

/// Never rounds some to none, or most to all.
pub fn share(part: i64, whole: i64) -> String {
    if whole <= 0 {
        return "-".to_owned();
    }
    match 100.0 * part as f64 / whole as f64 {
        ..0.05 if part > 0 => "<0.1%".to_owned(),
        99.95.. if part < whole => ">99.9%".to_owned(),
        percent => format!("{percent:.1}%"),
    }
}

/// For sentences, in which a decimal would only look precise. Never rounds to none or to all.
pub fn percent(share: f64) -> String {
    match 100.0 * share {
        ..0.5 if share > 0.0 => "under 1%".to_owned(),
        99.5.. if share < 1.0 => "over 99%".to_owned(),
        percent => format!("{percent:.0}%"),
    }
}

pub fn ratio(part: i64, whole: i64) -> f64 {
    if whole > 0 {
        part as f64 / whole as f64
    } else {
        0.0
    }
}

/// To three significant digits, with a decimal prefix: `1.50 GB`.
pub fn metric(value: f64, unit: &str) -> String {
    let whole = value.abs().round() as u64;
    let last_digit = 10_u64.pow(whole.max(100).ilog10() - 2);
    let rounded = whole.saturating_add(last_digit / 2) / last_digit * last_digit;
    let decimals = 2 - rounded.max(1).ilog10() as usize % 3;
    let sign = if value < 0.0 { "-" } else { "" };
    format!("{sign}{:.decimals$}", ByteSize(rounded).display().si()).replace('B', unit)
}

/// `rank 3`, or `ranks 0-2, 5`. They come in order.
pub fn rank_list(ranks: &[i32]) -> String {
    const MOST_RUNS: usize = 8;
    let runs = ranks.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let mut runs: Vec<_> = runs.take(MOST_RUNS + 1).collect();
    if let Some(more) = runs.get_mut(MOST_RUNS) {
        *more = format!("… ({} in all)", count(ranks.len() as i64));
    }
    format!(
        "{} {}",
        if ranks.len() == 1 { "rank" } else { "ranks" },
        runs.join(", ")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_keep_three_digits() {
        let texts = [0.0, 999.0, 999.6e3, -12_345.0, 3e18].map(|bytes| metric(bytes, "B"));
        assert_eq!(texts, ["0 B", "999 B", "1.00 MB", "-12.3 kB", "3.00 EB"]);
    }

    #[test]
    fn durations_keep_three_digits() {
        for (ns, text) in [
            (0.0, "0 ns"),
            (999.0, "999 ns"),
            (9_996.0, "10.0 µs"),
            (999_600.0, "1.00 ms"),
            (123_456_789.0, "123 ms"),
            (999.6e9, "16 min 40 s"),
            (7_500e9, "2 h 5 min"),
        ] {
            assert_eq!(duration(ns), text);
        }
    }

    #[test]
    fn counts_are_grouped() {
        let texts = [0, 999, 1_000, -100, 12_345_678].map(count);
        assert_eq!(texts, ["0", "999", "1,000", "-100", "12,345,678"]);
    }

    #[test]
    fn shares_keep_their_ends_honest() {
        let texts = [0, 1, 5_000, 9_999, 10_000].map(|part| share(part, 10_000));
        assert_eq!(texts, ["0.0%", "<0.1%", "50.0%", ">99.9%", "100.0%"]);
        assert_eq!(share(0, 0), "-");
    }
}
