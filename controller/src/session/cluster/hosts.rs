//! Expands host lists in Slurm's notation, such as `login,n[01-04,7],rack[1-2]-gpu[0-3]`.

use std::collections::HashSet;
use std::str::FromStr;

const MAX_HOSTS: usize = 16_384;
const MAX_PATTERN_BYTES: usize = 4096;

/// The names of one or more hosts, each once, in the order that they were written in.
#[derive(Clone, Debug, PartialEq)]
pub struct HostList(pub Vec<String>);

#[derive(Debug, thiserror::Error)]
pub enum HostListError {
    #[error("it names no host; write it like n[1-4],login")]
    Empty,
    #[error("it names more than {MAX_HOSTS} hosts; name fewer")]
    TooMany,
    #[error("a host's name cannot begin with '-', or be that long; write it like n[1-4],login")]
    BadName,
    #[error("{0:?} cannot be part of a host's name; write it like n[1-4],login")]
    BadCharacter(char),
    #[error("a [ is not closed; add a ]")]
    UnclosedBracket,
    #[error("{0:?} is not a rising range of numbers; write it like n[01-04,7]")]
    BadRange(String),
}

impl FromStr for HostList {
    type Err = HostListError;

    fn from_str(text: &str) -> Result<Self, HostListError> {
        let mut is_in_brackets = false;
        let is_separator = |character: char| {
            is_in_brackets = character == '[' || (is_in_brackets && character != ']');
            !is_in_brackets && (character == ',' || character.is_whitespace())
        };
        let mut hosts = Vec::new();
        for pattern in text.split(is_separator).filter(|pattern| !pattern.is_empty()) {
            hosts.extend(expand_pattern(pattern, MAX_HOSTS - hosts.len())?);
        }
        let mut seen = HashSet::new();
        hosts.retain(|host| seen.insert(host.clone()));
        if hosts.is_empty() { Err(HostListError::Empty) } else { Ok(Self(hosts)) }
    }
}

/// Expands one pattern, such as `rack[1-2]-gpu[0-3]`, into at most `limit` names.
fn expand_pattern(pattern: &str, limit: usize) -> Result<Vec<String>, HostListError> {
    // ssh would take a name that begins with a hyphen for an option.
    if pattern.starts_with('-') || pattern.len() > MAX_PATTERN_BYTES {
        return Err(HostListError::BadName);
    }
    let is_name_character =
        |character: char| character.is_ascii_alphanumeric() || "._-@:".contains(character);
    let mut hosts = vec![String::new()];
    let mut rest = pattern;
    while let Some(next) = rest.chars().next() {
        let (suffixes, after) = if let Some(bracketed) = rest.strip_prefix('[') {
            let (ranges, after) = bracketed.split_once(']').ok_or(HostListError::UnclosedBracket)?;
            (expand_ranges(ranges, limit)?, after)
        } else if is_name_character(next) {
            let length = rest.find(|character| !is_name_character(character)).unwrap_or(rest.len());
            (vec![rest[..length].to_owned()], &rest[length..])
        } else {
            return Err(HostListError::BadCharacter(next));
        };
        if hosts.len() * suffixes.len() > limit {
            return Err(HostListError::TooMany);
        }
        hosts = hosts
            .iter()
            .flat_map(|host| suffixes.iter().map(move |suffix| format!("{host}{suffix}")))
            .collect();
        rest = after;
    }
    Ok(hosts)
}

/// Expands `01-04,7` into at most `limit` numbers, each padded to the width of the first in its range.
fn expand_ranges(ranges: &str, limit: usize) -> Result<Vec<String>, HostListError> {
    let parse_number = |text: &str| text.parse::<u32>().ok().filter(|_| !text.starts_with('+'));
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first_text, last_text) = range.split_once('-').unwrap_or((range, range));
        let width = first_text.trim().len();
        let (first, last) = match (parse_number(first_text.trim()), parse_number(last_text.trim())) {
            (Some(first), Some(last)) if first <= last => (first, last),
            _ => return Err(HostListError::BadRange(range.into())),
        };
        if numbers.len() + (last - first) as usize >= limit {
            return Err(HostListError::TooMany);
        }
        numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Ok(numbers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expands_ranges_with_their_padding() {
        let hosts = " login n[08-10, 7],r[1-2]g[0-1],login,\n".parse::<HostList>().unwrap().0;
        assert_eq!(hosts, ["login", "n08", "n09", "n10", "n7", "r1g0", "r1g1", "r2g0", "r2g1"]);
    }

    #[test]
    fn refuses_what_is_no_list_of_hosts() {
        for text in [
            "",
            ",",
            "n[1-",
            "n[3-1]",
            "n[a]",
            "n[]",
            "n]",
            "-oProxyCommand=x",
            "a;b",
            "$(id)",
            "n[1-4000000000]",
            "[1-999][1-999]",
        ] {
            assert!(text.parse::<HostList>().is_err(), "{text}");
        }
    }
}
