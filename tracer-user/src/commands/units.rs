//! Times, shares and sizes, as options give them.

use std::time::Duration;

use bytesize::ByteSize;
use tracer_capture::windows::parse_time;

pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let duration = parse_time(text).filter(|duration| !duration.is_zero());
    duration.ok_or("give a positive time, such as 10s, 2m, 500ms, or bare seconds")
}

pub fn parse_baseline(text: &str) -> Result<Duration, &'static str> {
    parse_time(text).ok_or("give a time, such as 5s, or 0 for no baseline")
}

/// A bare number is refused, since 0.5 could mean half a percent or half.
pub fn parse_percent(text: &str) -> Result<f64, &'static str> {
    let percent = text
        .trim()
        .strip_suffix('%')
        .and_then(|it| it.trim().parse::<f64>().ok());
    let percent = percent.filter(|&percent| percent > 0.0 && percent <= 100.0);
    Ok(percent.ok_or("give a share of step time above 0% and up to 100%, such as 1%")? / 100.0)
}

pub fn parse_size(text: &str) -> Result<u64, &'static str> {
    let size = text.parse::<ByteSize>().ok();
    let size = size.filter(|&size| size >= ByteSize::kb(10));
    let size = size.ok_or("give a size of at least 10KB with its unit, such as 500MB or 2GB")?;
    Ok(size.as_u64())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_take_units_or_bare_seconds() {
        for (text, millis) in [
            ("10s", 10_000),
            ("2m", 120_000),
            (" 1.5 ", 1500),
            ("1m 30s", 90_000),
        ] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)));
        }
        for text in ["", "0", "-1", "soon", "inf", "NaN"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_and_budgets_need_their_units() {
        assert_eq!(parse_size("2GB"), Ok(2_000_000_000));
        assert_eq!(parse_size(" 1.5 mib"), Ok(3 << 19));
        assert_eq!(parse_percent("0.5 %"), Ok(0.005));
        assert!(
            ["2", "-1GB", "big", "2 parsecs"]
                .iter()
                .all(|it| parse_size(it).is_err())
        );
        assert!(
            ["1", "0%", "-1%", "NaN%"]
                .iter()
                .all(|it| parse_percent(it).is_err())
        );
    }
}
