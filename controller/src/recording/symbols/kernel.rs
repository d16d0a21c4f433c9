//! Symbolizes the kernel's addresses, from `/proc/kallsyms`.
//!
//! The kernel takes up to a tenth of a second to print that list, which is more than all else in a `stop`.
//! The symbols of the core kernel cannot change until the next boot, so a sorted copy of those is cached.
//! The list itself is read only for addresses that the copy cannot name, which may be in a kernel module.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use perftap_common::recording::frame::FileOffset;

use super::types::{AddressInfo, KALLSYMS_PATH, ModuleSymbols, SymbolError};
use crate::support::cache::{self, BOOT_ID};
use crate::support::files;

/// The list has no sizes, so an address this far past a symbol is taken to be outside its function.
const MAX_FUNCTION_BYTES: u64 = 128 * 1024;

/// A line of the list, such as `ffffffffc0a01000 t probe\t[module]`.
struct KernelSymbol<'a> {
    address: u64,
    /// The type letter, a space and the name. A kernel module's symbol goes on with a tab and the module.
    description: &'a str,
}

impl<'a> KernelSymbol<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (address, description) = line.split_once(' ')?;
        Some(Self { address: u64::from_str_radix(address, 16).ok()?, description })
    }

    fn is_code(&self) -> bool {
        self.description.starts_with(['t', 'T', 'w', 'W'])
    }

    /// Returns the name if this is a function that can have `address`, which must not be before it.
    fn function_at(&self, address: u64) -> Option<&'a str> {
        let name = self.name()?;
        // These two have the type of code, but mark where the code ends.
        let is_function = self.is_code() && !matches!(name, "" | "_etext" | "_einittext");
        (is_function && address - self.address < MAX_FUNCTION_BYTES).then_some(name)
    }

    /// Returns the name without its module, and without a compiler's suffix such as `.cold`.
    fn name(&self) -> Option<&'a str> {
        self.description.get(2..)?.split(['\t', '.']).next()
    }
}

/// Looks up addresses of the kernel that had this boot id.
pub fn symbolize(boot_id: &str, addresses: &BTreeSet<FileOffset>) -> Result<ModuleSymbols, SymbolError> {
    if boot_id != *BOOT_ID {
        return Err(SymbolError::OtherBoot);
    }
    check_kallsyms_access()?;
    if let Some(copy) = open_cached_copy() {
        let symbols = look_up_all(&copy[cache_heading().len()..], addresses);
        if symbols.values().all(|info| !info.functions.is_empty()) {
            return Ok(symbols);
        }
    }
    let list = read_sorted_list(|_| true).map_err(SymbolError::KallsymsUnreadable)?;
    Ok(look_up_all(list.as_bytes(), addresses))
}

/// Fails if this user cannot see the addresses of the kernel's symbols.
pub fn check_kallsyms_access() -> Result<(), SymbolError> {
    let file = File::open(KALLSYMS_PATH).map_err(SymbolError::KallsymsUnreadable)?;
    // Hidden addresses show as zeros. Per-CPU variables come first, and may be at zero anyway.
    let mut lines = BufReader::new(file).lines().map_while(Result::ok);
    match lines.find_map(|line| Some(KernelSymbol::parse(&line).filter(KernelSymbol::is_code)?.address)) {
        Some(1..) => Ok(()),
        _ => Err(SymbolError::KallsymsRestricted),
    }
}

/// Writes the cached copy unless this boot has one, so that the first `stop` is as quick as later ones.
pub fn warm_cache() {
    if open_cached_copy().is_none()
        && check_kallsyms_access().is_ok()
        && let Some(path) = cache_path()
        && let Err(error) = write_cached_copy(&path)
    {
        log::info!("cannot keep a copy of {KALLSYMS_PATH}: {error}");
    }
}

fn cache_path() -> Option<PathBuf> {
    Some(cache::directory()?.join("kernel-symbols"))
}

/// Returns the first line of the cached copy, which names the boot that it is valid for.
fn cache_heading() -> String {
    format!("{} by address\n", *BOOT_ID)
}

fn open_cached_copy() -> Option<Mmap> {
    cache::map_file(&cache_path()?).filter(|copy| copy.starts_with(cache_heading().as_bytes()))
}

fn write_cached_copy(path: &Path) -> io::Result<()> {
    // Only the lines of kernel modules have a tab.
    let core_symbols = read_sorted_list(|line| !line.contains('\t'))?;
    files::replace(path, (cache_heading() + &core_symbols).as_bytes(), files::PRIVATE)
}

/// Returns the wanted lines of the list, sorted by address.
fn read_sorted_list(is_wanted: impl Fn(&str) -> bool) -> io::Result<String> {
    let list = std::fs::read_to_string(KALLSYMS_PATH)?;
    let mut lines: Vec<&str> = list.split_inclusive('\n').filter(|line| is_wanted(line)).collect();
    lines.sort_by_cached_key(|line| KernelSymbol::parse(line).map(|symbol| symbol.address));
    Ok(lines.concat())
}

/// Names the addresses from a list that is sorted by address.
pub fn look_up_all(list: &[u8], addresses: &BTreeSet<FileOffset>) -> ModuleSymbols {
    let mut symbols = ModuleSymbols::new();
    let (mut symbol, mut next_start) = (None, 0);
    for &address in addresses {
        // Most addresses are in the same function as the one before.
        if address.0 >= next_start {
            (symbol, next_start) = symbols_around(list, address.0).unwrap_or_default();
        }
        let name = symbol.as_ref().and_then(|symbol| symbol.function_at(address.0));
        symbols.insert(
            address,
            AddressInfo { functions: Vec::from_iter(name.map(String::from)), ..AddressInfo::default() },
        );
    }
    symbols
}

/// Returns the last symbol at or before `address`, and the address of the next. It bisects the text, so that few
/// lines are parsed.
fn symbols_around(mut list: &[u8], address: u64) -> Option<(Option<KernelSymbol<'_>>, u64)> {
    let (mut found, mut next_start) = (None, u64::MAX);
    while !list.is_empty() {
        let start = list[..list.len() / 2].iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1);
        let line = list[start..].split_inclusive(|byte| *byte == b'\n').next()?;
        let symbol = KernelSymbol::parse(str::from_utf8(line).ok()?.trim_end())?;
        if symbol.address <= address {
            found = Some(symbol);
            list = &list[start + line.len()..];
        } else {
            next_start = symbol.address;
            list = &list[..start];
        }
    }
    Some((found, next_start))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_has_the_function_that_begins_last_before_it() {
        let list =
            b"10 T alias\n10 T first\n20 t second.cold\n30 T _etext\n40 D data\n50 t probe\t[module]\n";
        let addresses = [0xf, 0x10, 0x1f, 0x20, 0x30, 0x41, 0x55, 1 << 20].map(FileOffset);
        let names =
            Vec::from_iter(look_up_all(list, &addresses.into()).values().map(|info| info.functions.concat()));
        assert_eq!(names, ["", "first", "first", "second", "", "", "probe", ""]);
    }
}
