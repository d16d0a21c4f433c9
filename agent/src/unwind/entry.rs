//! One function's call frame information, as gimli can parse it.
//!
//! `.eh_frame` and `.debug_frame` are sequences of records. A frame description entry (FDE) covers one
//! function, and points to a common information entry (CIE) that it shares with others.

use gimli::{BaseAddresses, EhFrame, EndianSlice, FrameDescriptionEntry, NativeEndian, UnwindSection};

use super::image::u32_at;

/// The first read of a record has this length, which is enough for most.
const FIRST_READ_BYTES: u64 = 128;

/// One FDE with its CIE copied right before it, so that gimli can parse the two as a whole `.eh_frame`.
#[derive(Clone)]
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
    /// Joins two results of [`read_record`].
    pub fn new(mut cie: Vec<u8>, mut fde: Vec<u8>, fde_address: u64) -> Self {
        let fde_offset = cie.len();
        // An FDE's second field is the distance from that field back to its CIE.
        fde[4..8].copy_from_slice(&(fde_offset as u32 + 4).to_ne_bytes());
        cie.append(&mut fde);
        Self { bytes: cie, fde_offset, address: fde_address.wrapping_sub(fde_offset as u64) }
    }

    pub fn length(&self) -> usize {
        self.bytes.len()
    }

    pub fn parse(&self) -> Option<ParsedEntry<'_>> {
        let section = EhFrame::new(&self.bytes, NativeEndian);
        let bases = BaseAddresses::default().set_eh_frame(self.address);
        let fde = section.fde_from_offset(&bases, self.fde_offset.into(), EhFrame::cie_from_offset).ok()?;
        Some(ParsedEntry { section, bases, fde })
    }
}

/// Reads a CIE or an FDE, including the length field that it begins with. The result has at least 8 bytes.
/// `read` gives up to a number of bytes from the record's start.
pub fn read_record(read: &dyn Fn(u64) -> Option<Vec<u8>>) -> Option<Vec<u8>> {
    let mut bytes = read(FIRST_READ_BYTES)?;
    let length = u64::from(u32_at(&bytes, 0).filter(|length| *length >= 4)?) + 4;
    if length > bytes.len() as u64 {
        bytes = read(length)?;
    }
    bytes.truncate(length as usize);
    (bytes.len() as u64 == length).then_some(bytes)
}
