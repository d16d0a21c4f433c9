//! Names the kernel's addresses, from `/proc/kallsyms`.

use std::collections::BTreeSet;

use perftap_common::recording::frame::FileOffset;

use super::{Places, Symbol};

/// The list has no sizes. Nothing this far past a symbol is still its function.
const LARGEST_FUNCTION: u64 = 128 * 1024;

pub fn read() -> Result<String, String> {
    let list = std::fs::read_to_string("/proc/kallsyms")
        .map_err(|error| format!("cannot read /proc/kallsyms: {error}"))?;
    // Hidden addresses show as zeros.
    if list.lines().next_back().is_none_or(|line| line.starts_with("0000000000000000")) {
        return Err("this user sees no addresses in /proc/kallsyms; root can allow it with \
                    `sysctl kernel.kptr_restrict=0 kernel.perf_event_paranoid=1`"
            .into());
    }
    Ok(list)
}

pub fn name(boot: &str, addresses: &BTreeSet<FileOffset>) -> Result<Places, String> {
    if !std::fs::read_to_string("/proc/sys/kernel/random/boot_id").is_ok_and(|id| id.trim() == boot) {
        return Err("it is not the running one; report once on the job's machine, before it reboots".into());
    }
    let list = read()?;
    let mut symbols: Vec<(u64, &str)> = list
        .lines()
        .filter_map(|line| line.split_once(' '))
        .filter_map(|(at, rest)| Some((u64::from_str_radix(at, 16).ok()?, rest)))
        .collect();
    symbols.sort_by_key(|(start, _)| *start);
    let function = |address: u64| {
        let (start, rest) = symbols[..symbols.partition_point(|(start, _)| *start <= address)].last()?;
        let (kind, name) = rest.split_once(' ')?;
        let name = name.split(['\t', '.']).next()?;
        let is_code = matches!(kind, "t" | "T" | "w" | "W") && !matches!(name, "" | "_etext" | "_einittext");
        (is_code && address - start < LARGEST_FUNCTION).then(|| Symbol { name: name.into(), source: None })
    };
    Ok(addresses.iter().map(|address| (*address, Vec::from_iter(function(address.0)))).collect())
}
