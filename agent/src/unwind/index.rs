//! Finds the CFI entry for an address, without holding a module's `.eh_frame` in memory.
//!
//! `.eh_frame` is a sequence of records. A frame description entry (FDE) covers one function, and
//! points back to a common information entry (CIE) that it shares with others.

use gimli::{BaseAddresses, EhFrame, EndianSlice, FrameDescriptionEntry, NativeEndian, UnwindSection};

use super::image::{Image, LinkAddress};

/// The bytes with which every linker begins `.eh_frame_hdr`. They announce version 1, a relative
/// pointer, a 32-bit count, and a sorted table of pairs of 32-bit distances from the header.
const USUAL_HEADER: [u8; 4] = [1, 0x1b, 0x03, 0x3b];
const COUNT_OFFSET: usize = 8;
const TABLE_OFFSET: u64 = 12;
const TABLE_ROW_BYTES: u64 = 8;

/// A binary search reads all the remaining rows at once when no more than this many are left.
const MAX_ROWS_PER_READ: u64 = 256;

/// A static program has no `.eh_frame_hdr`, so up to this many of its records are scanned instead.
const MAX_SCANNED_RECORDS: usize = 200_000;

/// The first read of a record has this length, which is enough for most.
const FIRST_READ_BYTES: u64 = 128;

/// An ELF file, with the means to find its CFI entries.
pub struct IndexedImage {
    pub image: Image,
    /// This is `None` if the file has no CFI at all.
    index: Option<Index>,
}

impl IndexedImage {
    /// Indexes an image. For a static program that takes a read for each function.
    pub fn new(image: Image) -> Self {
        let index = Index::from_header(&image).or_else(|| Index::from_scan(&image));
        Self { image, index }
    }

    pub(super) fn has_cfi(&self) -> bool {
        self.index.is_some()
    }

    /// Returns the entry of the last function that starts at or before `address`. The function may
    /// also end before it.
    pub(super) fn find_entry(&self, address: LinkAddress) -> Option<CfiEntry> {
        let fde = match self.index.as_ref()? {
            Index::Header { start, rows } => search_header(&self.image, *start, *rows, address)?,
            Index::Scanned(rows) => {
                rows[rows.partition_point(|row| row.function <= address).checked_sub(1)?].fde
            }
        };
        CfiEntry::from_fde(&self.image, fde, read_record(&self.image, fde)?)
    }
}

enum Index {
    /// The table in `.eh_frame_hdr`, which is searched in the file.
    Header { start: LinkAddress, rows: u64 },
    /// A sorted table that was built by scanning `.eh_frame`.
    Scanned(Vec<IndexRow>),
}

/// The start of a function, and the address of its FDE.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct IndexRow {
    function: LinkAddress,
    fde: LinkAddress,
}

impl Index {
    fn from_header(image: &Image) -> Option<Self> {
        let start = image.eh_frame_hdr()?;
        let bytes = image.read(start, TABLE_OFFSET).filter(|bytes| bytes.starts_with(&USUAL_HEADER))?;
        Some(Self::Header { start, rows: u32_at(&bytes, COUNT_OFFSET)?.into() })
    }

    fn from_scan(image: &Image) -> Option<Self> {
        let (start, length) = image.eh_frame()?;
        let mut rows = Vec::new();
        let mut position = start;
        for _ in 0..MAX_SCANNED_RECORDS {
            if position.0 - start.0 >= length {
                break;
            }
            let Some(bytes) = read_record(image, position) else { break };
            let next = LinkAddress(position.0.checked_add(bytes.len() as u64)?);
            if let Some(entry) = CfiEntry::from_fde(image, position, bytes)
                && let Some(parsed) = entry.parse()
            {
                rows.push(IndexRow { function: LinkAddress(parsed.fde.initial_address()), fde: position });
            }
            position = next;
        }
        rows.sort_unstable();
        (!rows.is_empty()).then_some(Self::Scanned(rows))
    }
}

/// Returns the address of the FDE of the last function that starts at or before `address`.
fn search_header(image: &Image, header: LinkAddress, rows: u64, address: LinkAddress) -> Option<LinkAddress> {
    let (mut first, mut end) = (0, rows);
    while end - first > MAX_ROWS_PER_READ {
        let middle = first.midpoint(end);
        if read_rows(image, header, middle, 1)?.first()?.function <= address {
            first = middle;
        } else {
            end = middle;
        }
    }
    let remaining = read_rows(image, header, first, end - first)?;
    Some(remaining.iter().take_while(|row| row.function <= address).last()?.fde)
}

fn read_rows(image: &Image, header: LinkAddress, first: u64, count: u64) -> Option<Vec<IndexRow>> {
    let start = LinkAddress(header.0.checked_add(TABLE_OFFSET + first * TABLE_ROW_BYTES)?);
    let bytes = image.read(start, count * TABLE_ROW_BYTES)?;
    let to_address =
        |distance: &[u8; 4]| LinkAddress(header.0.wrapping_add_signed(i32::from_ne_bytes(*distance).into()));
    let (distances, _) = bytes.as_chunks();
    let (pairs, _) = distances.as_chunks();
    let to_row =
        |[function, fde]: &[[u8; 4]; 2]| IndexRow { function: to_address(function), fde: to_address(fde) };
    Some(pairs.iter().map(to_row).collect())
}

/// Reads a CIE or an FDE, including the length field that it begins with.
fn read_record(image: &Image, address: LinkAddress) -> Option<Vec<u8>> {
    let mut bytes = image.read(address, FIRST_READ_BYTES)?;
    let length = u64::from(u32_at(&bytes, 0).filter(|length| *length >= 4)?) + 4;
    if length > bytes.len() as u64 {
        bytes = image.read(address, length)?;
    }
    bytes.truncate(length as usize);
    (bytes.len() as u64 == length).then_some(bytes)
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes.get(offset..)?.first_chunk().copied().map(u32::from_ne_bytes)
}

/// One FDE with its CIE copied right before it, so that gimli can parse the two as a whole section.
pub struct CfiEntry {
    bytes: Vec<u8>,
    fde_offset: usize,
    /// The address of that section. It is chosen so that the FDE keeps its own address, to which its
    /// pointers are relative.
    address: u64,
}

/// What gimli needs in order to evaluate a [`CfiEntry`].
pub struct ParsedEntry<'a> {
    pub section: EhFrame<EndianSlice<'a, NativeEndian>>,
    pub bases: BaseAddresses,
    pub fde: FrameDescriptionEntry<EndianSlice<'a, NativeEndian>>,
}

impl CfiEntry {
    /// Reads the CIE of the record `fde`, which is at `address`. Returns `None` if the record is itself
    /// a CIE.
    fn from_fde(image: &Image, address: LinkAddress, mut fde: Vec<u8>) -> Option<Self> {
        // An FDE's second field is the distance from that field back to its CIE.
        let cie_distance = u32_at(&fde, 4).filter(|distance| *distance != 0)?;
        let cie = LinkAddress(address.0.checked_add(4)?.checked_sub(cie_distance.into())?);
        let mut bytes = read_record(image, cie)?;
        let fde_offset = bytes.len();
        fde[4..8].copy_from_slice(&(fde_offset as u32 + 4).to_ne_bytes());
        bytes.append(&mut fde);
        Some(Self { bytes, fde_offset, address: address.0.wrapping_sub(fde_offset as u64) })
    }

    pub fn parse(&self) -> Option<ParsedEntry<'_>> {
        let section = EhFrame::new(&self.bytes, NativeEndian);
        let bases = BaseAddresses::default().set_eh_frame(self.address);
        let fde = section.fde_from_offset(&bases, self.fde_offset.into(), EhFrame::cie_from_offset).ok()?;
        Some(ParsedEntry { section, bases, fde })
    }
}
