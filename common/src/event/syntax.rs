//! The lexical rules of perf's syntax for events.

/// Splits `text` at those separators that are not inside `{}`, `''` or the slashes of `pmu/terms/`.
/// The pieces are trimmed, and empty ones are dropped.
pub fn split_outside_brackets(text: &str, is_separator: fn(char) -> bool) -> Vec<&str> {
    let mut pieces = Vec::new();
    let (mut piece_start, mut word_start) = (0, 0);
    let (mut in_quotes, mut in_slashes, mut in_braces) = (false, false, false);
    for (offset, c) in text.char_indices() {
        match c {
            '\'' => in_quotes = !in_quotes,
            _ if in_quotes => {}
            // A breakpoint has a single slash, before its length.
            '/' if !text[word_start..].starts_with("mem:") => in_slashes = !in_slashes,
            _ if in_slashes => {}
            '{' | '}' => in_braces = c == '{',
            _ if is_separator(c) && !in_braces => {
                pieces.push(&text[piece_start..offset]);
                piece_start = offset + c.len_utf8();
            }
            _ => {}
        }
        if !in_quotes && !in_slashes && (is_event_separator(c) || "{;".contains(c)) {
            word_start = offset + c.len_utf8();
        }
    }
    pieces.push(&text[piece_start..]);
    pieces.into_iter().map(str::trim).filter(|piece| !piece.is_empty()).collect()
}

pub fn is_event_separator(c: char) -> bool {
    c == ',' || c.is_whitespace()
}

/// Parses a decimal number, or a hexadecimal one after `0x`.
pub fn parse_number(text: &str) -> Option<u64> {
    match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}
