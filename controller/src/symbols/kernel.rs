//! Names the kernel's addresses, from `/proc/kallsyms`.
//!
//! The kernel takes up to a tenth of a second to print that list, more than all else in a `stop`.
//! Its own part cannot change until the next boot, so we keep a private copy of that.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::PathBuf;

use perftap_common::private;
use perftap_common::recording::frame::FileOffset;

use super::{Named, Places};
use crate::library;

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

fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}

fn copy_path() -> Option<PathBuf> {
    Some(library::directory()?.join("kernel-symbols"))
}

/// The copy, past its first line, if that names this boot.
fn open_copy() -> Option<BufReader<File>> {
    let mut copy = BufReader::new(private::open(&copy_path()?, false).ok()?);
    let mut first = String::new();
    copy.read_line(&mut first).ok()?;
    (first.trim() == boot_id()).then_some(copy)
}

/// Makes the copy, once in a boot, so that the first `stop` is as quick as later ones.
pub fn prepare() {
    let write_copy = |path: PathBuf| -> io::Result<()> {
        let list = std::fs::read_to_string(LIST)?;
        // Modules come last, each symbol with its module's name after a tab.
        let core = list.find('\t').map_or(&*list, |tab| list[..tab].rsplit_once('\n').unwrap_or_default().0);
        let mut copy = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
        copy.write_all(format!("{}\n{core}", boot_id()).as_bytes())?;
        Ok(copy.persist(path).map(drop)?)
    };
    if check_access().is_ok()
        && open_copy().is_none()
        && let Some(Err(error)) = copy_path().map(write_copy)
    {
        log::info!("cannot keep a copy of {LIST}: {error}");
    }
}

pub fn name(boot: &str, addresses: &BTreeSet<FileOffset>) -> Result<Places, String> {
    if boot != boot_id() {
        return Err("it is not the running one; report once on the job's machine, before it reboots".into());
    }
    check_access()?;
    let mut list = String::new();
    let is_copied = open_copy().is_some_and(|mut copy| copy.read_to_string(&mut list).is_ok());
    let code = || list.lines().filter_map(parse).filter(|(_, rest)| is_code(rest)).map(|(start, _)| start);
    let core = code().next().unwrap_or(0)..code().next_back().unwrap_or(0);
    if !is_copied || !addresses.iter().all(|address| core.contains(&address.0)) {
        list = std::fs::read_to_string(LIST).map_err(|error| format!("cannot read {LIST}: {error}"))?;
    }
    let mut symbols: Vec<(u64, &str)> = list.lines().filter_map(parse).collect();
    symbols.sort_by_key(|(start, _)| *start);
    let function = |address: u64| {
        let (start, rest) = symbols[..symbols.partition_point(|(start, _)| *start <= address)].last()?;
        let name = rest.get(2..)?.split(['\t', '.']).next()?;
        let is_function = is_code(rest) && !matches!(name, "" | "_etext" | "_einittext");
        (is_function && address - start < LARGEST_FUNCTION).then(|| name.into())
    };
    Ok(addresses
        .iter()
        .map(|address| (*address, Named { functions: Vec::from_iter(function(address.0)), line: None }))
        .collect())
}
