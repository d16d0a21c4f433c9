//! Names the kernel's addresses, from `/proc/kallsyms`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufRead, BufReader};

use perftap_common::recording::frame::FileOffset;

use super::{Places, Symbol};

/// The list has no sizes. Nothing this far past a symbol is still its function.
const LARGEST_FUNCTION: u64 = 128 * 1024;

/// Each symbol's address, and the rest of its line.
pub fn symbols() -> Result<impl Iterator<Item = (u64, String)>, String> {
    let file =
        File::open("/proc/kallsyms").map_err(|error| format!("cannot read /proc/kallsyms: {error}"))?;
    let symbols = BufReader::new(file).lines().map_while(Result::ok).filter_map(|mut line| {
        let start = u64::from_str_radix(line.drain(..=line.find(' ')?).as_str().trim_end(), 16).ok()?;
        Some((start, line))
    });
    // Hidden addresses show as zeros. Per-CPU variables come first, and may be at zero anyway.
    let mut symbols = symbols.skip_while(|(_, rest)| !is_code(rest)).peekable();
    if symbols.peek().is_none_or(|(start, _)| *start == 0) {
        return Err("this user sees no addresses in /proc/kallsyms; root can allow it with \
                    `sysctl kernel.kptr_restrict=0 kernel.perf_event_paranoid=1`"
            .into());
    }
    Ok(symbols)
}

fn is_code(rest: &str) -> bool {
    rest.starts_with(['t', 'T', 'w', 'W'])
}

pub fn name(boot: &str, addresses: &BTreeSet<FileOffset>) -> Result<Places, String> {
    if !std::fs::read_to_string("/proc/sys/kernel/random/boot_id").is_ok_and(|id| id.trim() == boot) {
        return Err("it is not the running one; report once on the job's machine, before it reboots".into());
    }
    // For each address, the last symbol that lies between it and the address before it.
    let mut nearest: BTreeMap<FileOffset, (u64, String)> = BTreeMap::new();
    let mut first_start = None;
    for (start, rest) in symbols()? {
        let is_all_in_core =
            addresses.first().is_some_and(|lowest| lowest.0 >= *first_start.get_or_insert(start));
        match addresses.range(FileOffset(start)..).next() {
            Some(address) if nearest.get(address).is_none_or(|(best, _)| start >= *best) => {
                nearest.insert(*address, (start, rest));
            }
            // The kernel takes tens of milliseconds to print the list. Its own part is sorted, and
            // modules, which are not, come after it with their names after a tab.
            None if is_all_in_core && !rest.contains('\t') => break,
            _ => {}
        }
    }
    let function = |address: &FileOffset| {
        let (_, (start, rest)) = nearest.range(..=address).next_back()?;
        let name = rest.get(2..)?.split(['\t', '.']).next()?;
        let is_function = is_code(rest) && !matches!(name, "" | "_etext" | "_einittext");
        (is_function && address.0 - start < LARGEST_FUNCTION)
            .then(|| Symbol { name: name.into(), source: None })
    };
    Ok(addresses.iter().map(|address| (*address, Vec::from_iter(function(address)))).collect())
}
