//! Finds the function at an address in the ELF symbol tables, `.symtab` and `.dynsym`.

use std::collections::BTreeSet;

use object::{Object, ObjectSymbol, SymbolKind};

use super::demangle::demangle;

/// The suffixes that compilers give to the pieces and the specialised copies of a function.
const CLONE_SUFFIXES: [&str; 7] =
    [".cold", ".part.", ".isra.", ".constprop.", ".lto_priv.", ".llvm.", ".localalias"];

struct CodeSymbol<'a> {
    start: u64,
    size: u64,
    is_local: bool,
    name: &'a [u8],
}

/// The symbols of code that can matter for a given set of addresses.
pub struct SymbolTable<'a> {
    /// These are sorted by their start.
    symbols: Vec<CodeSymbol<'a>>,
}

impl<'a> SymbolTable<'a> {
    /// Reads the symbols of a module and of its debug file. It keeps only those that cover one of
    /// `addresses` or have no size, so that there are few to sort.
    pub fn read(
        module: &object::File<'a>,
        debug_file: Option<&object::File<'a>>,
        addresses: &BTreeSet<u64>,
    ) -> Self {
        let addresses = Vec::from_iter(addresses.iter().copied());
        let covers_an_address = |start: u64, size: u64| {
            let next = addresses.get(addresses.partition_point(|address| *address < start));
            next.is_some_and(|next| next - start < size)
        };
        let mut symbols = Vec::new();
        for file in std::iter::once(module).chain(debug_file) {
            for symbol in file.symbols().chain(file.dynamic_symbols()) {
                let (start, size) = (symbol.address(), symbol.size());
                if (size == 0 || covers_an_address(start, size))
                    && !symbol.is_undefined()
                    && matches!(symbol.kind(), SymbolKind::Text | SymbolKind::Unknown)
                    && let Ok(name @ [_, ..]) = symbol.name_bytes()
                    && !is_mapping_symbol(name)
                {
                    symbols.push(CodeSymbol { start, size, is_local: symbol.is_local(), name });
                }
            }
        }
        symbols.sort_unstable_by_key(|symbol| symbol.start);
        Self { symbols }
    }

    /// Returns the name of the innermost symbol that covers `address`. A symbol that only comes before the
    /// address is not used, since the address may be in a stripped function after it.
    pub fn name_covering(&self, address: u64) -> Option<String> {
        let before = &self.symbols[..self.symbols.partition_point(|symbol| symbol.start <= address)];
        let start = before.iter().rfind(|symbol| address - symbol.start < symbol.size)?.start;
        preferred_name(self.starting_at(start).filter(|symbol| address - start < symbol.size))
    }

    /// Returns the name of a symbol without a size at `start`. Functions in assembly often have no size.
    pub fn name_of_sizeless(&self, start: u64) -> Option<String> {
        preferred_name(self.starting_at(start).filter(|symbol| symbol.size == 0))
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

/// Returns the one of a function's aliases that a programmer would have written, demangled.
fn preferred_name<'a>(aliases: impl Iterator<Item = &'a CodeSymbol<'a>>) -> Option<String> {
    let leading_underscores = |name: &[u8]| name.iter().take_while(|byte| **byte == b'_').count();
    let symbol = aliases.min_by_key(|symbol| {
        (leading_underscores(symbol.name), symbol.is_local, symbol.name.len(), symbol.name)
    })?;
    let name = String::from_utf8_lossy(symbol.name);
    let name = strip_suffixes(&name);
    Some(demangle(name).unwrap_or_else(|| name.into()))
}

/// Returns a symbol's name without its version (`@GLIBC_2.2.5`) and its [`CLONE_SUFFIXES`].
fn strip_suffixes(name: &str) -> &str {
    let clone_suffixes = CLONE_SUFFIXES.iter().filter_map(|suffix| {
        // Go's names have dots of their own, so a suffix must end the name or lead to a number.
        let (stem, rest) = name.split_once(suffix)?;
        (!rest.starts_with(char::is_alphabetic)).then_some(stem.len())
    });
    match clone_suffixes.chain(name.find('@')).min() {
        Some(length @ 1..) => &name[..length],
        _ => name,
    }
}
