//! Finds the entry for an address in `.eh_frame`, without holding that section in memory.

use object::NativeEndian as Native;

use super::entry::{CfiEntry, read_record};
use super::image::{Image, LinkAddress, u32_at};
use super::search::{IndexRow, SortedTable, search_rows};

/// The bytes with which every linker begins `.eh_frame_hdr`. They announce version 1, a relative
/// pointer, a 32-bit count, and a sorted table of pairs of 32-bit distances from the header.
const USUAL_HEADER: [u8; 4] = [1, 0x1b, 0x03, 0x3b];
const COUNT_OFFSET: usize = 8;
const TABLE_OFFSET: u64 = 12;

/// A static program has no `.eh_frame_hdr`, so up to this many of its records are scanned instead.
const MAX_SCANNED_RECORDS: usize = 200_000;

pub enum EhFrameIndex {
    /// The table in `.eh_frame_hdr`, which is searched in the file.
    Header(SortedTable),
    /// A sorted table that was built by scanning `.eh_frame`.
    Scanned(Vec<IndexRow>),
}

impl EhFrameIndex {
    /// Returns `None` if the image has no entries. For a static program this takes a read for each function.
    pub fn new(image: &Image) -> Option<Self> {
        Self::from_header(image).or_else(|| Self::from_scan(image))
    }

    fn from_header(image: &Image) -> Option<Self> {
        let header = image.eh_frame_hdr()?;
        let bytes = image.read(header, TABLE_OFFSET).filter(|bytes| bytes.starts_with(&USUAL_HEADER))?;
        let (start, rows) = (header.0.checked_add(TABLE_OFFSET)?, u32_at(&bytes, COUNT_OFFSET)?);
        Some(Self::Header(SortedTable::new(start, rows, header.0, header.0)))
    }

    fn from_scan(image: &Image) -> Option<Self> {
        let section = *image.sections()?.find(b".eh_frame")?;
        let start = section.sh_addr.get(Native);
        let mut rows = Vec::new();
        let mut position = start;
        for _ in 0..MAX_SCANNED_RECORDS {
            if position - start >= section.sh_size.get(Native) {
                break;
            }
            let Some(bytes) = record_at(image, position) else { break };
            let next = position.checked_add(bytes.len() as u64)?;
            if let Some(entry) = with_cie(image, position, bytes)
                && let Some(parsed) = entry.parse()
            {
                rows.push(IndexRow { function: LinkAddress(parsed.fde.initial_address()), entry: position });
            }
            position = next;
        }
        rows.sort_unstable();
        (!rows.is_empty()).then_some(Self::Scanned(rows))
    }

    /// Returns the entry of the last function that starts at or before `address`. The function may
    /// also end before it.
    pub fn find(&self, image: &Image, address: LinkAddress) -> Option<CfiEntry> {
        let row = match self {
            Self::Header(table) => table.search(image, address)?,
            Self::Scanned(rows) => search_rows(rows, address)?,
        };
        with_cie(image, row.entry, record_at(image, row.entry)?)
    }
}

fn record_at(image: &Image, address: u64) -> Option<Vec<u8>> {
    read_record(&|length| image.read(LinkAddress(address), length))
}

/// Reads the CIE of the record `fde`, which is at `address`. Returns `None` if the record is itself a CIE.
fn with_cie(image: &Image, address: u64, fde: Vec<u8>) -> Option<CfiEntry> {
    let cie_distance = u32_at(&fde, 4).filter(|distance| *distance != 0)?;
    let cie = record_at(image, address.checked_add(4)?.checked_sub(cie_distance.into())?)?;
    Some(CfiEntry::new(cie, fde, address))
}
