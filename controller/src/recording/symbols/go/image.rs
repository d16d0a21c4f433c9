//! Reads the data of a 64-bit little-endian ELF file by address.

use std::collections::HashMap;

use object::{Object, ObjectSection};

/// The contents of a file by link-time address, as the dynamic linker would leave them.
pub struct Image<'a> {
    sections: Vec<LoadedSection<'a>>,
    /// The addend of each relative relocation, by the address that it is applied to.
    addends: HashMap<u64, u64>,
}

struct LoadedSection<'a> {
    address: u64,
    bytes: &'a [u8],
}

impl<'a> Image<'a> {
    /// Takes the sections that have one of these names.
    pub fn of(file: &object::File<'a>, names: &[&str]) -> Self {
        const RELOCATION_BYTES: usize = 24;
        /// `R_X86_64_RELATIVE` and `R_AARCH64_RELATIVE`.
        const RELATIVE_TYPES: [u64; 2] = [8, 1027];

        let mut sections = Vec::new();
        for section in names.iter().filter_map(|name| file.section_by_name(name)) {
            sections.push(LoadedSection {
                address: section.address(),
                bytes: section.data().unwrap_or_default(),
            });
        }
        let relocations = file.section_by_name(".rela.dyn").and_then(|section| section.data().ok());
        let mut addends = HashMap::new();
        for relocation in relocations.unwrap_or_default().chunks_exact(RELOCATION_BYTES) {
            let [address, kind, addend] = [0, 8, 16].map(|at| u64_at(relocation, at).unwrap_or_default());
            if RELATIVE_TYPES.contains(&kind) {
                addends.insert(address, addend);
            }
        }
        Self { sections, addends }
    }

    /// Returns the bytes from an address to the end of its section.
    pub fn bytes_at(&self, address: u64) -> Option<&'a [u8]> {
        self.sections.iter().find_map(|section| {
            let within = usize::try_from(address.checked_sub(section.address)?).ok()?;
            section.bytes.get(within..).filter(|rest| !rest.is_empty())
        })
    }

    /// Returns the pointer at an address. In a PIE, lld leaves it 0 and gives its value only in a relocation.
    pub fn pointer_at(&self, address: u64) -> Option<u64> {
        match u64_at(self.bytes_at(address)?, 0)? {
            0 => Some(self.addends.get(&address).copied().unwrap_or(0)),
            pointer => Some(pointer),
        }
    }
}

pub fn u32_at(bytes: &[u8], at: u64) -> Option<u32> {
    from(bytes, at)?.first_chunk().copied().map(u32::from_le_bytes)
}

pub fn u64_at(bytes: &[u8], at: u64) -> Option<u64> {
    from(bytes, at)?.first_chunk().copied().map(u64::from_le_bytes)
}

/// Returns the bytes from an offset on.
pub fn from(bytes: &[u8], at: u64) -> Option<&[u8]> {
    bytes.get(usize::try_from(at).ok()?..)
}
