//! Decodes JSON values.

use std::borrow::Cow;

use memchr::memchr;

/// A value as the file spells it, with its quotes. Empty if it is absent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Value<'a>(pub &'a [u8]);

/// A time, exact to a millionth of a nanosecond.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Nanos {
    pub rounded: i64,
    /// What rounding took off, in millionths.
    pub excess: i32,
}

impl<'a> Value<'a> {
    pub fn is_present(self) -> bool {
        !self.0.is_empty()
    }

    /// Without quotes, but with any escapes.
    #[inline]
    pub fn bare(self) -> &'a [u8] {
        match self.0 {
            [b'"', inner @ .., b'"'] => inner,
            other => other,
        }
    }

    /// Numbers may be quoted. Those beyond `i64` wrap, as ids and addresses should.
    #[inline]
    pub fn integer(self) -> Option<i64> {
        let (is_negative, digits) = sign(self.bare());
        let (number, rest) = leading_digits(digits);
        // A tool that passes a file through floats writes `7.0`.
        if rest.len() == digits.len() || !matches!(rest, b"" | b".0") {
            return None;
        }
        let number = number as i64;
        Some(if is_negative {
            number.wrapping_neg()
        } else {
            number
        })
    }

    pub fn unsigned<T: TryFrom<i64>>(self) -> Option<T> {
        self.integer()?.try_into().ok()
    }

    /// Reads decimal microseconds. A double would lose the last digits of a time since 1970.
    #[inline]
    pub fn micros(self) -> Option<Nanos> {
        let (is_negative, digits) = sign(self.bare());
        let (whole, rest) = leading_digits(digits);
        let (fraction, scale) = match rest {
            _ if !(1..=16).contains(&(digits.len() - rest.len())) => {
                return any_micros(self.bare());
            }
            [] => ((0, rest), 0),
            [b'.', decimals @ ..] if decimals.len() <= 3 => {
                (leading_digits(decimals), [0, 100, 10, 1][decimals.len()])
            }
            _ => return any_micros(self.bare()),
        };
        let (fraction, []) = fraction else {
            return any_micros(self.bare());
        };
        let nanos = i64::try_from(whole * 1000 + fraction * scale).ok()?;
        Some(Nanos {
            rounded: if is_negative { -nanos } else { nanos },
            excess: 0,
        })
    }

    /// The text, and whether it had to be repaired.
    pub fn text(self) -> (Cow<'a, str>, bool) {
        let text = String::from_utf8_lossy(self.bare());
        let is_repaired = matches!(text, Cow::Owned(_));
        if memchr(b'\\', self.bare()).is_none() {
            return (text, is_repaired);
        }
        match serde_json::from_str(&String::from_utf8_lossy(self.0)) {
            Ok(plain) => (Cow::Owned(plain), is_repaired),
            // Its writer did not escape it, so the `\t` of a Windows path is no tab either.
            Err(_) => (text, true),
        }
    }
}

/// The three numbers of `1,2,3` or `[1, 2, 3]`.
pub fn triple(list: &[u8]) -> Option<[u32; 3]> {
    let numbers = list.split(|byte| !byte.is_ascii_digit());
    let mut numbers = numbers.filter(|digits| !digits.is_empty());
    let mut next = || Value(numbers.next()?).unsigned();
    Some([next()?, next()?, next()?])
}

fn sign(number: &[u8]) -> (bool, &[u8]) {
    match number {
        [b'-', digits @ ..] => (true, digits),
        digits => (false, digits),
    }
}

#[inline]
fn leading_digits(mut bytes: &[u8]) -> (u64, &[u8]) {
    let mut number = 0u64;
    while let [digit @ b'0'..=b'9', rest @ ..] = bytes {
        number = number.wrapping_mul(10).wrapping_add((digit - b'0').into());
        bytes = rest;
    }
    (number, bytes)
}

/// Any number of decimals, and exponents.
fn any_micros(number: &[u8]) -> Option<Nanos> {
    let (is_negative, number) = sign(number);
    let number = str::from_utf8(number).ok()?;
    let (mantissa, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let (whole, decimals) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let mut digits = whole.chars().chain(decimals.chars());
    if whole.is_empty() || !digits.clone().all(|digit| digit.is_ascii_digit()) {
        return None;
    }
    let wanted = whole.len() as i64 + i64::from(exponent.parse::<i16>().ok()?) + 9;
    let millionths = (0..wanted).try_fold(0i128, |sum, _| {
        let digit = digits.next().and_then(|digit| digit.to_digit(10));
        sum.checked_mul(10)?.checked_add(digit.unwrap_or(0).into())
    })?;
    let millionths = if is_negative { -millionths } else { millionths };
    let rounded = millionths.checked_add(500_000)?.div_euclid(1_000_000);
    Some(Nanos {
        rounded: rounded.try_into().ok()?,
        excess: (millionths - rounded * 1_000_000) as i32,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn microseconds_become_exact_nanoseconds() {
        for (text, nanos) in [
            ("12", Some((12_000, 0))),
            ("-0.5", Some((-500, 0))),
            ("1700000000000100.701", Some((1_700_000_000_000_100_701, 0))),
            (
                "\"1736408883688177.93\"",
                Some((1_736_408_883_688_177_930, 0)),
            ),
            ("79196.600999999995", Some((79_196_601, -1))),
            ("0.60003125", Some((600, 31_250))),
            ("1.7e15", Some((1_700_000_000_000_000_000, 0))),
            ("1e-03", Some((1, 0))),
            ("1.5E2", Some((150_000, 0))),
            ("9999999999999999", None),
            ("18446744073709551.615", None),
            ("1e999", None),
            ("inf", None),
            ("1.2.3", None),
            ("", None),
        ] {
            let read = Value(text.as_bytes()).micros();
            assert_eq!(read.map(|it| (it.rounded, it.excess)), nanos, "{text}");
        }
    }

    #[test]
    fn text_is_unescaped_unless_its_writer_did_not_escape() {
        for (raw, text, is_repaired) in [
            (&br#""a\"\n\u00e9\ud83d\ude00""#[..], "a\"\né😀", false),
            (br#""torch\tensor\x.py""#, r"torch\tensor\x.py", true),
            (b"\"ge\xffmm\"", "ge\u{fffd}mm", true),
        ] {
            assert_eq!(Value(raw).text(), (text.into(), is_repaired));
        }
    }
}
