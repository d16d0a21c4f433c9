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
            '/' if in_slashes || !is_before_length(&text[word_start..], offset - word_start) => {
                in_slashes = !in_slashes;
            }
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

/// Parses a raw code: `r` or `r0x`, and then hexadecimal digits.
pub fn parse_raw(spelling: &str) -> Option<u64> {
    let spelling = spelling.to_ascii_lowercase();
    let digits = spelling.strip_prefix("r0x").or_else(|| spelling.strip_prefix('r'))?;
    // `from_str_radix` would accept a sign.
    if digits.starts_with('+') { None } else { u64::from_str_radix(digits, 16).ok() }
}

/// Splits an event at the slash that begins its terms, if it has one.
pub fn find_terms(event: &str) -> Option<(&str, &str)> {
    let (slash, _) = event.match_indices('/').find(|(slash, _)| !is_before_length(event, *slash))?;
    Some((&event[..slash], &event[slash + 1..]))
}

/// Whether the slash at this offset of `event` comes before a breakpoint's length, and so has no partner.
fn is_before_length(event: &str, slash: usize) -> bool {
    event.starts_with("mem:") && event[slash + 1..].starts_with(|c: char| c.is_ascii_digit())
}

/// Whether `name` matches a pattern in which `*` is any text and `?` any character, ignoring letter case.
pub fn matches_pattern(pattern: &str, name: &str) -> bool {
    let (pattern, name) = (pattern.as_bytes(), name.as_bytes());
    let (mut in_pattern, mut in_name) = (0, 0);
    // After a mismatch, the latest star takes one more character. These are the offsets to resume from.
    let mut after_star = None;
    while in_name < name.len() {
        match (pattern.get(in_pattern), after_star) {
            (Some(b'*'), _) => {
                in_pattern += 1;
                after_star = Some((in_pattern, in_name));
            }
            (Some(wanted), _) if *wanted == b'?' || wanted.eq_ignore_ascii_case(&name[in_name]) => {
                in_pattern += 1;
                in_name += 1;
            }
            (_, Some((resume_pattern, resume_name))) => {
                (in_pattern, in_name) = (resume_pattern, resume_name + 1);
                after_star = Some((in_pattern, in_name));
            }
            (_, None) => return false,
        }
    }
    pattern[in_pattern..].iter().all(|rest| *rest == b'*')
}
