//! Finds where a function begins and ends from its entry in `.eh_frame`, which outlasts stripping.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::ops::Range;

use gimli::{BaseAddresses, EhFrame, EhFrameHdr, EndianSlice, NativeEndian, ParsedEhFrameHdr, UnwindSection};
use object::{Object, ObjectSection};

type Reader<'a> = EndianSlice<'a, NativeEndian>;

pub struct UnwindRanges<'a> {
    eh_frame: EhFrame<Reader<'a>>,
    bases: BaseAddresses,
    /// An agent's copy of a module has no `.eh_frame_hdr`, and neither have most static programs.
    index: Option<ParsedEhFrameHdr<Reader<'a>>>,
    /// The ranges of all functions in order, which are read only if there is no index.
    all: OnceCell<Vec<Range<u64>>>,
}

impl<'a> UnwindRanges<'a> {
    pub fn new(file: &object::File<'a>) -> Self {
        let address_and_data = |name| {
            let section = file.section_by_name(name);
            section.and_then(|section| Some((section.address(), section.data().ok()?))).unwrap_or_default()
        };
        let ((address, entries), (index_address, index)) =
            (address_and_data(".eh_frame"), address_and_data(".eh_frame_hdr"));
        let address_bytes = if file.is_64() { 8 } else { 4 };
        let mut eh_frame = EhFrame::new(entries, NativeEndian);
        eh_frame.set_address_size(address_bytes);
        let bases = BaseAddresses::default().set_eh_frame(address).set_eh_frame_hdr(index_address);
        // gimli's search would overflow in a damaged table that claims more entries than it has bytes.
        let is_plausible = |parsed: &ParsedEhFrameHdr<Reader<'a>>| {
            let entries = parsed.table().and_then(|table| table.iter(&bases).size_hint().1);
            entries.is_some_and(|entries| entries <= index.len())
        };
        let index =
            EhFrameHdr::new(index, NativeEndian).parse(&bases, address_bytes).ok().filter(is_plausible);
        Self { eh_frame, bases, index, all: OnceCell::new() }
    }

    /// Returns the link-time addresses of the function that has `address`.
    pub fn covering(&self, address: u64) -> Option<Range<u64>> {
        if let Some(table) = self.index.as_ref().and_then(ParsedEhFrameHdr::table) {
            // gimli's own conversion of the entry's address to an offset would overflow in a damaged file.
            let entry = table.lookup(address, &self.bases).ok()?.direct().ok()?;
            let offset = usize::try_from(entry.checked_sub(self.bases.eh_frame.section?)?).ok()?;
            let fde =
                self.eh_frame.fde_from_offset(&self.bases, offset.into(), EhFrame::cie_from_offset).ok()?;
            return fde.contains(address).then(|| fde.initial_address()..fde.end_address());
        }
        let all = self.all.get_or_init(|| self.read_all());
        let before = &all[..all.partition_point(|range| range.start <= address)];
        before.last().filter(|range| range.contains(&address)).cloned()
    }

    fn read_all(&self) -> Vec<Range<u64>> {
        let mut entries = self.eh_frame.entries(&self.bases);
        let mut ranges = Vec::new();
        // A few CIEs serve all functions, and parsing one takes longer than parsing an FDE, so they are cached.
        let mut cies = BTreeMap::new();
        while let Ok(Some(entry)) = entries.next() {
            let gimli::CieOrFde::Fde(partial) = entry else { continue };
            let fde = partial.parse(|eh_frame, bases, offset| {
                cies.entry(offset.0).or_insert_with(|| eh_frame.cie_from_offset(bases, offset)).clone()
            });
            if let Ok(fde) = fde {
                ranges.push(fde.initial_address()..fde.end_address());
            }
        }
        ranges.sort_unstable_by_key(|range| (range.start, range.end));
        ranges
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_index_gives_the_ranges_that_a_scan_gives() {
        let bytes = std::fs::read("/bin/sh").unwrap();
        let file = object::File::parse(&*bytes).unwrap();
        let (indexed, scanned) =
            (UnwindRanges::new(&file), UnwindRanges { index: None, ..UnwindRanges::new(&file) });
        let ranges = scanned.read_all();
        assert!(indexed.index.is_some() && ranges.len() > 100);
        for address in
            ranges.iter().flat_map(|range| [range.start - 1, range.start, range.end - 1, range.end])
        {
            assert_eq!(indexed.covering(address), scanned.covering(address), "at {address:#x}");
        }
    }
}
