//! An ELF file together with the tables that say how to unwind its code.

use std::cell::OnceCell;

use super::debug_frame::DebugFrameIndex;
use super::eh_frame::EhFrameIndex;
use super::entry::CfiEntry;
use super::go_table::{GoFunction, GoTable};
use super::image::{Image, LinkAddress};

pub struct IndexedImage {
    pub image: Image,
    eh_frame: Option<EhFrameIndex>,
    /// These are looked for when `.eh_frame` first lacks an address.
    other_tables: OnceCell<Box<OtherTables>>,
}

#[derive(Default)]
struct OtherTables {
    go: Option<GoTable>,
    debug_frame: Option<DebugFrameIndex>,
}

impl IndexedImage {
    /// Indexes an image. For a static program that takes a read for each function.
    pub fn new(image: Image) -> Self {
        Self { eh_frame: EhFrameIndex::new(&image), image, other_tables: OnceCell::new() }
    }

    pub(super) fn has_eh_frame(&self) -> bool {
        self.eh_frame.is_some()
    }

    /// Returns the entry of the last function that starts at or before `address`. The function may
    /// also end before it.
    pub(super) fn find_in_eh_frame(&self, address: LinkAddress) -> Option<CfiEntry> {
        self.eh_frame.as_ref()?.find(&self.image, address)
    }

    /// Does the same in `.debug_frame`.
    pub(super) fn find_in_debug_frame(&self, address: LinkAddress) -> Option<CfiEntry> {
        self.other_tables().debug_frame.as_ref()?.find(&self.image, address)
    }

    pub(super) fn find_go_function(&self, address: LinkAddress) -> Option<GoFunction> {
        self.other_tables().go.as_ref()?.look_up(&self.image, address)
    }

    fn other_tables(&self) -> &OtherTables {
        self.other_tables.get_or_init(|| {
            let mut tables = Box::<OtherTables>::default();
            match self.image.sections() {
                // Go's own `.debug_frame` knows nothing of frame pointers, or of where a stack ends.
                Some(sections) if sections.find(b".go.buildinfo").is_some() => {
                    tables.go = GoTable::find(&self.image, &sections);
                }
                Some(sections) => tables.debug_frame = DebugFrameIndex::new(&self.image, &sections),
                None => {}
            }
            tables
        })
    }
}
