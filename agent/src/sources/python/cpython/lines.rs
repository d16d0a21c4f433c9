//! Decodes a code object's line table, which has had three formats. This file does no I/O.

/// Returns the line of the instruction that is `offset` bytes into the bytecode.
///
/// An instruction that the compiler has added, such as a jump back to the top of a loop, may have no line. It
/// gets the line of the instruction before it.
pub fn line_at(minor: u8, table: &[u8], first_line: u32, offset: u32) -> u32 {
    let (mut line, mut end) = (i64::from(first_line), 0_u64);
    let mut rest = table;
    while let [first, second @ ..] = rest {
        // `co_lnotab` gives where the next line begins, and the later formats where this one ends.
        let (length, step, entry_bytes) = match minor {
            9 if end + u64::from(*first) > u64::from(offset) => break,
            9 => (*first, second.first().map_or(0, |step| step.cast_signed().into()), 2),
            10 => (
                *first,
                second.first().filter(|step| **step != 0x80).map_or(0, |step| step.cast_signed().into()),
                2,
            ),
            _ => {
                let step = match first >> 3 & 15 {
                    kind @ 10..=12 => i64::from(kind) - 10,
                    13 | 14 => read_signed(second),
                    _ => 0,
                };
                // Only the first byte of an entry has its top bit set.
                (2 * ((first & 7) + 1), step, 1 + second.iter().take_while(|byte| **byte < 0x80).count())
            }
        };
        line += step;
        end += u64::from(length);
        if minor > 9 && end > u64::from(offset) {
            break;
        }
        rest = rest.get(entry_bytes..).unwrap_or_default();
    }
    u32::try_from(line).ok().filter(|line| *line > 0).unwrap_or(first_line)
}

/// Reads a number that has six bits in each byte, the lowest first, and its sign in the lowest bit.
fn read_signed(bytes: &[u8]) -> i64 {
    let mut number = 0_i64;
    for (index, byte) in bytes.iter().take(6).enumerate() {
        number |= i64::from(byte & 63) << (6 * index);
        if byte & 64 == 0 {
            break;
        }
    }
    if number & 1 == 0 { number >> 1 } else { -(number >> 1) }
}
