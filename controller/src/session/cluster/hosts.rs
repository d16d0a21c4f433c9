//! Host lists as Slurm writes them: `login,n[01-04,7],rack[1-2]-gpu[0-3]`.

use std::collections::HashSet;

const MOST_HOSTS: usize = 16_384;

#[derive(Clone, Debug, PartialEq)]
pub struct Hosts(pub Vec<String>);

pub fn parse(text: &str) -> Result<Hosts, String> {
    let mut is_in_brackets = false;
    let is_separator = |c: char| {
        is_in_brackets = c == '[' || (is_in_brackets && c != ']');
        !is_in_brackets && (c == ',' || c.is_whitespace())
    };
    let mut hosts = Vec::new();
    for pattern in text.split(is_separator).filter(|pattern| !pattern.is_empty()) {
        hosts.extend(expand(pattern, MOST_HOSTS - hosts.len())?);
    }
    let mut seen = HashSet::new();
    hosts.retain(|host| seen.insert(host.clone()));
    if hosts.is_empty() {
        Err("it names no host; write it like n[1-4],login".into())
    } else {
        Ok(Hosts(hosts))
    }
}

fn expand(pattern: &str, most: usize) -> Result<Vec<String>, String> {
    let too_many = || format!("it names more than {MOST_HOSTS} hosts; name fewer");
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-@:".contains(c);
    // To ssh, a name that begins with a hyphen would be an option.
    if pattern.starts_with('-') || pattern.len() > 4096 {
        return Err("a host's name cannot begin with '-', or be that long; write it like n[1-4],login".into());
    }
    let (mut hosts, mut rest) = (vec![String::new()], pattern);
    while !rest.is_empty() {
        let (endings, after) = match rest.strip_prefix('[') {
            Some(ranges) => {
                let (ranges, after) = ranges.split_once(']').ok_or("a [ is not closed; add a ]")?;
                (numbers(ranges, most)?.ok_or_else(too_many)?, after)
            }
            None => match rest.split_at(rest.find(|c| !is_plain(c)).unwrap_or(rest.len())) {
                ("", _) => {
                    return Err(format!(
                        "{:?} cannot be part of a host's name; write it like n[1-4],login",
                        rest.chars().next().unwrap_or(' ')
                    ));
                }
                (text, after) => (vec![text.to_owned()], after),
            },
        };
        if hosts.len() * endings.len() > most {
            return Err(too_many());
        }
        hosts = hosts
            .iter()
            .flat_map(|host| endings.iter().map(move |ending| format!("{host}{ending}")))
            .collect();
        rest = after;
    }
    Ok(hosts)
}

/// Each has as many digits as its range's first. `None` if there are more than `most`.
fn numbers(ranges: &str, most: usize) -> Result<Option<Vec<String>>, String> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range
            .split_once('-')
            .map_or((range.trim(), range.trim()), |(first, last)| (first.trim(), last.trim()));
        let number = |text: &str| text.parse::<u32>().ok().filter(|_| !text.starts_with('+'));
        let span = number(first).zip(number(last)).filter(|(first, last)| first <= last);
        let (from, to) = span
            .ok_or_else(|| format!("{range:?} is not a rising range of numbers; write it like n[01-04,7]"))?;
        if numbers.len() + (to - from) as usize >= most {
            return Ok(None);
        }
        numbers.extend((from..=to).map(|number| format!("{number:00$}", first.len())));
    }
    Ok(Some(numbers))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expands_ranges_with_their_padding() {
        let hosts = parse(" login n[08-10, 7],r[1-2]g[0-1],login,\n").unwrap().0;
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
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
