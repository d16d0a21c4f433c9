//! Names the kernel's addresses, from `/proc/kallsyms`.
//!
//! The kernel takes up to a tenth of a second to print that list, more than all else in a `stop`.
//! Its own part cannot change until the next boot, so we keep a private copy of that.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::PathBuf;

use memmap2::Mmap;
use perftap_common::recording::frame::FileOffset;

use super::{Named, Places};
use crate::support::cache::{self, BOOT_ID};
use crate::support::files;

const LIST: &str = "/proc/kallsyms";

/// The list has no sizes. Nothing this far past a symbol is still its function.
const LARGEST_FUNCTION: u64 = 128 * 1024;

/// A symbol's address, and its type and name.
fn parse(line: &str) -> Option<(u64, &str)> {
    let (start, rest) = line.split_once(' ')?;
    Some((u64::from_str_radix(start, 16).ok()?, rest))
}

fn is_code(rest: &str) -> bool {
    rest.starts_with(['t', 'T', 'w', 'W'])
}

/// Says why this user cannot have the kernel's names, if that is so.
pub fn check_access() -> Result<(), String> {
    let file = File::open(LIST).map_err(|error| format!("cannot read {LIST}: {error}"))?;
    // Hidden addresses show as zeros. Per-CPU variables come first, and may be at zero anyway.
    let mut lines = BufReader::new(file).lines().map_while(Result::ok);
    match lines.find_map(|line| parse(&line).filter(|(_, rest)| is_code(rest)).map(|(start, _)| start)) {
        Some(1..) => Ok(()),
        _ => Err(format!(
            "this user sees no addresses in {LIST}; root can allow it with \
             `sysctl kernel.kptr_restrict=0 kernel.perf_event_paranoid=1`"
        )),
    }
}

fn copy_path() -> Option<PathBuf> {
    Some(cache::directory()?.join("kernel-symbols"))
}

/// The copy, if its first line names this boot.
fn open_copy() -> Option<Mmap> {
    cache::map(&copy_path()?).filter(|copy| copy.starts_with(heading().as_bytes()))
}

fn heading() -> String {
    format!("{} by address\n", *BOOT_ID)
}

/// The lines of the list that are `is_wanted`, by address.
fn read_list(is_wanted: impl Fn(&&str) -> bool) -> io::Result<String> {
    let list = std::fs::read_to_string(LIST)?;
    let mut lines: Vec<&str> = list.split_inclusive('\n').filter(is_wanted).collect();
    lines.sort_by_cached_key(|line| parse(line).map(|(start, _)| start));
    Ok(lines.concat())
}

/// The last symbol at or before `address`. Bisecting the text spares parsing it.
fn before(mut list: &[u8], address: u64) -> Option<(u64, &str)> {
    let mut found = None;
    while !list.is_empty() {
        let start = list[..list.len() / 2].iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1);
        let line = list[start..].split_inclusive(|byte| *byte == b'\n').next()?;
        match parse(str::from_utf8(line).ok()?.trim_end())? {
            symbol if symbol.0 <= address => (found, list) = (Some(symbol), &list[start + line.len()..]),
            _ => list = &list[..start],
        }
    }
    found
}

/// Makes the copy, once in a boot, so that the first `stop` is as quick as later ones.
pub fn prepare() {
    let write_copy = |path: PathBuf| -> io::Result<()> {
        // A module's symbols have its name after a tab.
        let core = read_list(|line| !line.contains('\t'))?;
        files::replace(&path, (heading() + &core).as_bytes(), files::PRIVATE)
    };
    if open_copy().is_none()
        && check_access().is_ok()
        && let Some(Err(error)) = copy_path().map(write_copy)
    {
        log::info!("cannot keep a copy of {LIST}: {error}");
    }
}

fn function(list: &[u8], address: u64) -> Option<String> {
    let (start, rest) = before(list, address)?;
    let name = rest.get(2..)?.split(['\t', '.']).next()?;
    let is_function = is_code(rest) && !matches!(name, "" | "_etext" | "_einittext");
    (is_function && address - start < LARGEST_FUNCTION).then(|| name.into())
}

pub fn name(boot: &str, addresses: &BTreeSet<FileOffset>) -> Result<Places, String> {
    if boot != *BOOT_ID {
        return Err("it is not the running one; report once on the job's machine, before it reboots".into());
    }
    check_access()?;
    let name_all = |list: &[u8]| -> Places {
        let named = |address: u64| Named { functions: Vec::from_iter(function(list, address)), line: None };
        addresses.iter().map(|address| (*address, named(address.0))).collect()
    };
    // What the copy cannot name may be in a module.
    let by_copy = open_copy().map(|copy| name_all(&copy[heading().len()..]));
    match by_copy.filter(|places| places.values().all(|named| !named.functions.is_empty())) {
        Some(places) => Ok(places),
        None => Ok(name_all(
            read_list(|_| true).map_err(|error| format!("cannot read {LIST}: {error}"))?.as_bytes(),
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_has_the_function_that_begins_last_before_it() {
        let list =
            b"10 T alias\n10 T first\n20 t second.cold\n30 T _etext\n40 D data\n50 t probe\t[module]\n";
        let names = [0xf, 0x10, 0x1f, 0x20, 0x30, 0x41, 0x55, 1 << 20]
            .map(|at| function(list, at).unwrap_or_default());
        assert_eq!(names, ["", "first", "first", "second", "", "", "probe", ""]);
    }
}
