//! Finds the unwind entry for an address without holding a module's tables in memory.

use gimli::{BaseAddresses, EhFrame, EndianSlice, FrameDescriptionEntry, NativeEndian, UnwindSection};

use super::image::{Image, LinkAddress};

pub type Section<'a> = EhFrame<EndianSlice<'a, NativeEndian>>;
pub type Description<'a> = FrameDescriptionEntry<EndianSlice<'a, NativeEndian>>;

/// How every linker begins `.eh_frame_hdr`: version 1, a relative pointer, a 32-bit count, and a
/// sorted table of pairs of 32-bit distances from the header.
const USUAL_HEADER: [u8; 4] = [1, 0x1b, 0x03, 0x3b];
const TABLE_AT: u64 = 12;
const PAIR_BYTES: u64 = 8;
/// A search reads the rest of the table at once when this many pairs are left.
const PAIRS_A_READ: u64 = 256;

/// Static programs have no table, so we make one, up to this many functions.
const MOST_SCANNED: usize = 200_000;

pub enum Index {
    Table {
        header: LinkAddress,
        pairs: u64,
    },
    /// Each function's start and its entry's address, sorted.
    Scanned(Vec<(LinkAddress, LinkAddress)>),
}

impl Index {
    /// `None` if the module has no unwind entries at all.
    pub fn of(image: &Image) -> Option<Self> {
        Self::table(image).or_else(|| Self::scan(image))
    }

    fn table(image: &Image) -> Option<Self> {
        let header = image.eh_frame_hdr()?;
        let bytes = image.read(header, TABLE_AT).filter(|bytes| bytes.starts_with(&USUAL_HEADER))?;
        Some(Self::Table { header, pairs: u32_at(&bytes, 8)?.into() })
    }

    fn scan(image: &Image) -> Option<Self> {
        let (start, length) = image.eh_frame()?;
        let mut functions = Vec::new();
        let mut at = start;
        for _ in 0..MOST_SCANNED {
            let Some(bytes) = read_record(image, at).filter(|_| at.0 - start.0 < length) else { break };
            let next = LinkAddress(at.0.checked_add(bytes.len() as u64)?);
            let function =
                Entry::around(image, at, bytes).and_then(|entry| Some(entry.parse()?.2.initial_address()));
            functions.extend(function.map(|function| (LinkAddress(function), at)));
            at = next;
        }
        functions.sort_unstable();
        (!functions.is_empty()).then_some(Self::Scanned(functions))
    }

    /// The entry of the last function that starts at or before `address`. It may end before it too.
    pub fn entry(&self, image: &Image, address: LinkAddress) -> Option<Entry> {
        let at = match self {
            Self::Table { header, pairs } => search_table(image, *header, *pairs, address)?,
            Self::Scanned(functions) => {
                functions[functions.partition_point(|f| f.0 <= address).checked_sub(1)?].1
            }
        };
        Entry::around(image, at, read_record(image, at)?)
    }
}

fn search_table(image: &Image, header: LinkAddress, pairs: u64, address: LinkAddress) -> Option<LinkAddress> {
    let read = |first: u64, count: u64| {
        let bytes = image
            .read(LinkAddress(header.0.checked_add(TABLE_AT + first * PAIR_BYTES)?), count * PAIR_BYTES)?;
        let at = |distance: &[u8; 4]| {
            LinkAddress(header.0.wrapping_add_signed(i32::from_ne_bytes(*distance).into()))
        };
        Some(
            bytes
                .as_chunks()
                .0
                .as_chunks()
                .0
                .iter()
                .map(|[start, entry]| (at(start), at(entry)))
                .collect::<Vec<_>>(),
        )
    };
    let (mut first, mut end) = (0, pairs);
    while end - first > PAIRS_A_READ {
        let middle = first.midpoint(end);
        if read(middle, 1)?.first()?.0 <= address { first = middle } else { end = middle }
    }
    read(first, end - first)?
        .into_iter()
        .take_while(|(start, _)| *start <= address)
        .last()
        .map(|(_, entry)| entry)
}

/// A CIE or an FDE, with the length that it begins with.
fn read_record(image: &Image, at: LinkAddress) -> Option<Vec<u8>> {
    let mut bytes = image.read(at, 128)?;
    let length = u64::from(u32_at(&bytes, 0).filter(|length| *length >= 4)?) + 4;
    if length > bytes.len() as u64 {
        bytes = image.read(at, length)?;
    }
    bytes.truncate(length as usize);
    (bytes.len() as u64 == length).then_some(bytes)
}

fn u32_at(bytes: &[u8], at: usize) -> Option<u32> {
    bytes.get(at..)?.first_chunk().copied().map(u32::from_ne_bytes)
}

/// An `.eh_frame` section of two records: one FDE, with its CIE moved right before it.
pub struct Entry {
    bytes: Vec<u8>,
    fde_offset: usize,
    /// Chosen so that the FDE keeps its address, which its pointers are relative to.
    address: u64,
}

impl Entry {
    /// `None` if the record is itself a CIE.
    fn around(image: &Image, at: LinkAddress, mut fde: Vec<u8>) -> Option<Self> {
        let distance = u32_at(&fde, 4).filter(|distance| *distance != 0)?;
        let mut bytes = read_record(image, LinkAddress(at.0.checked_add(4)?.checked_sub(distance.into())?))?;
        let fde_offset = bytes.len();
        fde[4..8].copy_from_slice(&(fde_offset as u32 + 4).to_ne_bytes());
        bytes.append(&mut fde);
        Some(Self { bytes, fde_offset, address: at.0.wrapping_sub(fde_offset as u64) })
    }

    pub fn parse(&self) -> Option<(Section<'_>, BaseAddresses, Description<'_>)> {
        let section = EhFrame::new(&self.bytes, NativeEndian);
        let bases = BaseAddresses::default().set_eh_frame(self.address);
        let description =
            section.fde_from_offset(&bases, self.fde_offset.into(), EhFrame::cie_from_offset).ok()?;
        Some((section, bases, description))
    }
}
