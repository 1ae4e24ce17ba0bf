//! Decodes a code object's table of lines, of which CPython has had three formats.

/// The line of the instruction at `offset` bytes, unless the compiler gave it none.
pub fn line_at(minor: u8, table: &[u8], first_line: i32, offset: u32) -> Option<i32> {
    let pairs = table.chunks_exact(2);
    let pairs = pairs.map(|pair| (u32::from(pair[0]), pair[1].cast_signed()));
    let (mut line, mut end) = (first_line, 0_u32);
    match minor {
        // Each pair says how far on the next change of line is, and by how much.
        ..=9 => {
            for (length, change) in pairs {
                end += length;
                if end > offset {
                    break;
                }
                line = line.wrapping_add(change.into());
            }
            Some(line)
        }
        // Each pair is a run of instructions, and how far its line is from the last.
        10 => {
            for (length, change) in pairs {
                let change = (change != i8::MIN).then_some(i32::from(change));
                (line, end) = (line.wrapping_add(change.unwrap_or(0)), end + length);
                if end > offset {
                    return change.map(|_| line);
                }
            }
            None
        }
        // Each entry starts at a byte with the top bit, which holds its form and its length.
        _ => {
            for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
                let change = match entry[0] >> 3 & 15 {
                    15 => None,
                    13 | 14 => Some(signed_varint(&entry[1..])),
                    form @ 10..=12 => Some(i32::from(form) - 10),
                    _ => Some(0),
                };
                line = line.wrapping_add(change.unwrap_or(0));
                end += 2 * (u32::from(entry[0] & 7) + 1);
                if end > offset {
                    return change.map(|_| line);
                }
            }
            None
        }
    }
}

/// Six bits a byte, lowest first, with the sign in the lowest bit.
fn signed_varint(bytes: &[u8]) -> i32 {
    let mut value = 0;
    for (place, byte) in bytes.iter().take(5).enumerate() {
        value |= i32::from(byte & 63) << (6 * place);
        if byte & 64 == 0 {
            break;
        }
    }
    if value & 1 == 1 {
        -(value >> 1)
    } else {
        value >> 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(minor: u8, table: &[u8]) -> [Option<i32>; 4] {
        [0, 2, 4, 6].map(|offset| line_at(minor, table, 10, offset))
    }

    #[test]
    fn each_format_goes_far_on_and_back() {
        let expected = [Some(11), Some(211), Some(209), None];
        assert_eq!(lines(9, &[0, 1, 2, 127, 0, 73, 2, 254])[..3], expected[..3]);
        assert_eq!(lines(10, &[2, 1, 0, 127, 2, 73, 2, 254, 2, 128]), expected);
        assert_eq!(
            lines(11, &[0xd8, 0, 0, 0xe8, 80, 6, 0xe8, 5, 0xf8]),
            expected
        );
    }
}
