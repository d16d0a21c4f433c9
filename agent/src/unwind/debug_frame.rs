//! Finds the entry for an address in `.debug_frame`, where `-g -fno-asynchronous-unwind-tables` puts it.
//!
//! The section is not loaded and has no index, so it is scanned once. Its records are rewritten as those of
//! `.eh_frame`, which saves the library a second copy of gimli's parser.

use object::{NativeEndian as Native, elf};

use super::entry::{CfiEntry, read_record};
use super::image::{Image, LinkAddress, Sections, u32_at, u64_at};
use super::search::{IndexRow, search_rows};

const MAX_RECORDS: usize = 500_000;
const SCAN_BYTES: u64 = 16 * 1024;

/// An FDE begins with its length, the offset of its CIE and its function's address. A CIE has this in place of
/// the offset.
const CIE_ID: u32 = u32::MAX;
const FDE_HEADER_BYTES: usize = 16;

pub struct DebugFrameIndex {
    /// The section's place in the file.
    start: u64,
    length: u64,
    /// Each row has the offset of an FDE in the section.
    rows: Vec<IndexRow>,
}

impl DebugFrameIndex {
    /// Returns `None` if the section is missing or compressed.
    pub fn new(image: &Image, sections: &Sections) -> Option<Self> {
        let section = sections.find(b".debug_frame")?;
        if section.sh_type.get(Native) == elf::SHT_NOBITS
            || section.sh_flags.get(Native).0 & elf::SHF_COMPRESSED.0 != 0
        {
            return None;
        }
        let mut index = Self {
            start: section.sh_offset.get(Native),
            length: section.sh_size.get(Native),
            rows: Vec::new(),
        };
        let (mut buffer, mut buffered_at, mut position) = (Vec::new(), 0, 0);
        for _ in 0..MAX_RECORDS {
            if (position - buffered_at) as usize + FDE_HEADER_BYTES > buffer.len() {
                (buffer, buffered_at) =
                    (index.read(image, position, SCAN_BYTES).unwrap_or_default(), position);
            }
            let record = &buffer[(position - buffered_at) as usize..];
            // The largest length announces the 64-bit format of DWARF.
            let Some(length) = u32_at(record, 0).filter(|length| *length != u32::MAX) else { break };
            // The linker leaves the entries of discarded functions at address 0.
            if let Some(function @ 1..) = u64_at(record, 8)
                && u32_at(record, 4) != Some(CIE_ID)
            {
                index.rows.push(IndexRow { function: LinkAddress(function), entry: position });
            }
            position += u64::from(length) + 4;
        }
        index.rows.sort_unstable();
        Some(index)
    }

    /// Returns the entry of the last function that starts at or before `address`. The function may
    /// also end before it.
    pub fn find(&self, image: &Image, address: LinkAddress) -> Option<CfiEntry> {
        let record_at = |position| read_record(&|length| self.read(image, position, length));
        let fde = record_at(search_rows(&self.rows, address)?.entry)?;
        let mut cie = record_at(u32_at(&fde, 4)?.into())?;
        cie[4..8].fill(0);
        // After an empty augmentation, version 4 has the sizes of an address and of a segment selector.
        if cie[8..].starts_with(&[4, 0, 8, 0]) {
            cie[8] = 3;
            cie.copy_within(12.., 10);
            let end = cie.len();
            cie[end - 2..].fill(gimli::DW_CFA_nop.0);
        }
        Some(CfiEntry::new(cie, fde, 0))
    }

    fn read(&self, image: &Image, position: u64, length: u64) -> Option<Vec<u8>> {
        image
            .read_from_file(self.start.checked_add(position)?, length.min(self.length.checked_sub(position)?))
    }
}
