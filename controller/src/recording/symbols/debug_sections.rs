//! Loads those DWARF sections of a file that symbolization reads.

use std::collections::HashMap;
use std::convert::Infallible;

use gimli::{Dwarf, DwarfPackage, EndianSlice, NativeEndian, SectionId};
use rayon::prelude::*;

use super::line_table::DwarfReader;
use super::section_cache::{self, SectionBytes};

/// The sections that symbolization needs. The others can be large, and slow to decompress.
const NEEDED_SECTIONS: [SectionId; 10] = [
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];

/// The decompressed sections of one file.
pub struct DebugSections<'a>(HashMap<SectionId, SectionBytes<'a>>);

impl<'a> DebugSections<'a> {
    pub fn load(file: &object::File<'a>) -> Self {
        let load_one = |id: SectionId| Some((id, section_cache::load_section(file, id.name())?));
        Self(NEEDED_SECTIONS.into_par_iter().filter_map(load_one).collect())
    }

    /// Loads a `.dwo` or a `.dwp` file. A package's index refers to every section, so it must have them all.
    pub fn load_split(file: &object::File<'a>) -> Self {
        use SectionId::{DebugCuIndex, DebugLoc, DebugLocLists, DebugMacinfo, DebugMacro};
        let ids = NEEDED_SECTIONS.into_iter().chain([
            DebugCuIndex,
            DebugLoc,
            DebugLocLists,
            DebugMacinfo,
            DebugMacro,
        ]);
        Self(ids.filter_map(|id| Some((id, section_cache::load_section(file, id.dwo_name()?)?))).collect())
    }

    pub fn to_dwarf(&self) -> Dwarf<DwarfReader<'_>> {
        let Ok(dwarf) = Dwarf::load(|id| Ok::<_, Infallible>(self.reader(id)));
        dwarf
    }

    pub fn to_package(&self) -> gimli::Result<DwarfPackage<DwarfReader<'_>>> {
        DwarfPackage::load(|id| Ok(self.reader(id)), EndianSlice::new(&[], NativeEndian))
    }

    fn reader(&self, id: SectionId) -> DwarfReader<'_> {
        EndianSlice::new(self.0.get(&id).map_or(&[][..], |bytes| (**bytes).as_ref()), NativeEndian)
    }
}
