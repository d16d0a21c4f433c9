//! Finds the function at an address in the ELF symbol tables, `.symtab` and `.dynsym`.

use std::collections::BTreeSet;
use std::ops::Range;

use object::{Object, ObjectSymbol, SymbolKind};

use super::demangle::{demangle, source_name};

/// Only this many of the symbols at one address are demangled.
const MAX_SYMBOLS_AT_ONE_ADDRESS: usize = 16;

struct CodeSymbol<'a> {
    start: u64,
    size: u64,
    is_local: bool,
    is_weak: bool,
    name: &'a [u8],
}

impl CodeSymbol<'_> {
    /// Returns whether this is the kind of symbol that a C library adds to a function: a weak, a reserved or a
    /// versioned one. A mangled name is a function's own, although it is often weak.
    fn is_declared_alias(&self) -> bool {
        (self.is_weak || self.name.starts_with(b"_") || self.name.contains(&b'@'))
            && demangle(&String::from_utf8_lossy(self.name)).is_none()
    }
}

/// The symbols of code that can matter for a given set of addresses.
pub struct SymbolTable<'a> {
    /// These are sorted by their start.
    symbols: Vec<CodeSymbol<'a>>,
}

impl<'a> SymbolTable<'a> {
    /// Reads the symbols of all the files that describe a module. It keeps only those that cover one of
    /// `addresses` or have no size, so that there are few to sort.
    pub fn read(files: &[&object::File<'a>], addresses: &BTreeSet<u64>) -> Self {
        let addresses = Vec::from_iter(addresses.iter().copied());
        let covers_an_address = |start: u64, size: u64| {
            let next = addresses.get(addresses.partition_point(|address| *address < start));
            next.is_some_and(|next| next - start < size)
        };
        let mut symbols = Vec::new();
        for file in files {
            for symbol in file.symbols().chain(file.dynamic_symbols()) {
                let (start, size) = (symbol.address(), symbol.size());
                if (size == 0 || covers_an_address(start, size))
                    && !symbol.is_undefined()
                    && matches!(symbol.kind(), SymbolKind::Text | SymbolKind::Unknown)
                    && let Ok(name @ [_, ..]) = symbol.name_bytes()
                    && !is_mapping_symbol(name)
                {
                    let (is_local, is_weak) = (symbol.is_local(), symbol.is_weak());
                    symbols.push(CodeSymbol { start, size, is_local, is_weak, name });
                }
            }
        }
        symbols.sort_unstable_by_key(|symbol| symbol.start);
        Self { symbols }
    }

    /// Returns the function of the innermost symbol that covers `address`, and then the others that share its
    /// code. A symbol that only comes before the address is not used, since the address may be in a stripped
    /// function after it.
    pub fn functions_covering(&self, address: u64) -> Vec<String> {
        let Some(innermost) = self.extent_covering(address) else { return Vec::new() };
        let covering =
            self.starting_at(innermost.start).filter(|symbol| address - symbol.start < symbol.size);
        distinct_functions(covering.collect())
    }

    /// Returns the addresses of the innermost symbol that covers `address`.
    pub fn extent_covering(&self, address: u64) -> Option<Range<u64>> {
        let before = &self.symbols[..self.symbols.partition_point(|symbol| symbol.start <= address)];
        let innermost = before.iter().rfind(|symbol| address - symbol.start < symbol.size)?;
        Some(innermost.start..innermost.start.saturating_add(innermost.size))
    }

    /// Returns the name of a symbol without a size at `start`. Functions in assembly often have no size.
    pub fn name_of_sizeless(&self, start: u64) -> Option<String> {
        let sizeless = self.starting_at(start).filter(|symbol| symbol.size == 0);
        distinct_functions(sizeless.collect()).into_iter().next()
    }

    fn starting_at(&self, start: u64) -> impl Iterator<Item = &CodeSymbol<'a>> {
        let from_start = &self.symbols[self.symbols.partition_point(|symbol| symbol.start < start)..];
        from_start.iter().take_while(move |symbol| symbol.start == start)
    }
}

/// Whether the symbol only marks where code (`$x`) or data (`$d`) begins, as assemblers do on aarch64.
fn is_mapping_symbol(name: &[u8]) -> bool {
    matches!(name, [b'$', b'x' | b'd'] | [b'$', b'x' | b'd', b'.', ..])
}

/// Returns the functions that the symbols at one address stand for. The first is the name that a programmer
/// would most likely have written.
///
/// There are several if a linker or a compiler has folded functions with equal code into one. A library's
/// aliases for one function, such as `free`, `cfree` and `__libc_free`, give only the first.
fn distinct_functions(mut symbols: Vec<&CodeSymbol<'_>>) -> Vec<String> {
    let leading_underscores = |name: &[u8]| name.iter().take_while(|byte| **byte == b'_').count();
    symbols.sort_by_key(|symbol| {
        (leading_underscores(symbol.name), symbol.is_local, symbol.name.len(), symbol.name)
    });
    symbols.dedup_by_key(|symbol| symbol.name);
    if symbols.len() > 1 && symbols.iter().any(|symbol| symbol.is_declared_alias()) {
        symbols.truncate(1);
    }
    let mut functions: Vec<String> = Vec::new();
    for symbol in symbols.iter().take(MAX_SYMBOLS_AT_ONE_ADDRESS) {
        let name = source_name(&String::from_utf8_lossy(symbol.name));
        // Libraries for Fortran define each function in the spellings of several compilers.
        let is_respelling =
            |other: &String| other.trim_end_matches('_').eq_ignore_ascii_case(name.trim_end_matches('_'));
        if !functions.iter().any(is_respelling) {
            functions.push(name);
        }
    }
    functions
}

#[cfg(test)]
mod tests {
    use super::*;

    fn functions_of(names: &[&'static str]) -> Vec<String> {
        let symbol = |name: &&'static str| CodeSymbol {
            start: 1,
            size: 1,
            is_local: false,
            is_weak: false,
            name: name.as_bytes(),
        };
        distinct_functions(Vec::from_iter(names.iter().map(symbol)).iter().collect())
    }

    #[test]
    fn folded_functions_are_told_from_the_aliases_of_one() {
        assert_eq!(functions_of(&["sum_b", "sum_a", "sum_a.localalias"]), ["sum_a", "sum_b"]);
        assert_eq!(functions_of(&["_Z3sumPl", "_Z3sumPm"]), ["sum(long*)", "sum(unsigned long*)"]);
        assert_eq!(functions_of(&["_ZN4gridC1Ev", "_ZN4gridC2Ev"]), ["grid::grid()"]);
        assert_eq!(functions_of(&["__libc_free", "cfree", "free"]), ["free"]);
        assert_eq!(functions_of(&["dgemm_", "DGEMM", "dgemm"]), ["DGEMM"]);
    }
}
