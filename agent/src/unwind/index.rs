//! An ELF file together with the tables that say how to unwind its code.

use std::cell::{OnceCell, RefCell};
use std::ops::Range;

use super::debug_frame::DebugFrameIndex;
use super::eh_frame::EhFrameIndex;
use super::entry::{CfiEntry, ParsedEntry};
use super::go_table::{GoFunction, GoTable};
use super::image::{Image, LinkAddress};
use super::x86_64;

/// Samples fall on many addresses of few functions, so this many entries of up to this length are kept.
const MAX_READ_ENTRIES: usize = 512;
const MAX_READ_ENTRY_BYTES: usize = 512;

/// A longer function is not read to find out whether it has a frame.
const MAX_LEAF_BYTES: u64 = 4096;

pub struct IndexedImage {
    pub image: Image,
    eh_frame: Option<Box<EhFrameIndex>>,
    /// The entries of `.eh_frame` that have been read, in the order of their functions.
    read_entries: RefCell<Vec<ReadEntry>>,
    /// These are looked for when `.eh_frame` first lacks an address.
    other_tables: OnceCell<Box<OtherTables>>,
}

struct ReadEntry {
    function: Range<u64>,
    entry: CfiEntry,
    is_frameless_leaf: OnceCell<bool>,
}

#[derive(Default)]
struct OtherTables {
    go: Option<GoTable>,
    debug_frame: Option<DebugFrameIndex>,
}

impl IndexedImage {
    /// Indexes an image. For a static program that takes a read for each function.
    pub fn new(image: Image) -> Self {
        Self {
            eh_frame: EhFrameIndex::new(&image).map(Box::new),
            image,
            read_entries: RefCell::default(),
            other_tables: OnceCell::new(),
        }
    }

    pub(super) fn has_eh_frame(&self) -> bool {
        self.eh_frame.is_some()
    }

    /// Returns the entry of the last function that starts at or before `address`. The function may
    /// also end before it.
    pub(super) fn find_in_eh_frame(&self, address: LinkAddress) -> Option<CfiEntry> {
        let mut read_entries = self.read_entries.borrow_mut();
        let position = match position_of(&read_entries, address) {
            Ok(position) => return Some(read_entries[position].entry.clone()),
            Err(position) => position,
        };
        let entry = self.eh_frame.as_ref()?.find(&self.image, address)?;
        if read_entries.len() < MAX_READ_ENTRIES
            && entry.length() <= MAX_READ_ENTRY_BYTES
            && let Some(ParsedEntry { fde, .. }) = entry.parse()
            && fde.contains(address.0)
        {
            let function = fde.initial_address()..fde.end_address();
            read_entries.insert(
                position,
                ReadEntry { function, entry: entry.clone(), is_frameless_leaf: OnceCell::new() },
            );
        }
        Some(entry)
    }

    /// Whether the code of x86-64 shows that a function has no frame. Its entry must have been found before.
    pub(super) fn is_in_frameless_leaf(&self, address: LinkAddress) -> bool {
        let read_entries = self.read_entries.borrow();
        let Ok(position) = position_of(&read_entries, address) else { return false };
        let read = &read_entries[position];
        *read.is_frameless_leaf.get_or_init(|| {
            let length = read.function.end - read.function.start;
            let code =
                (length <= MAX_LEAF_BYTES).then(|| self.image.read(LinkAddress(read.function.start), length));
            code.flatten().is_some_and(|code| code.len() as u64 == length && x86_64::is_frameless_leaf(&code))
        })
    }

    /// Returns the same as `find_in_eh_frame`, from `.debug_frame`.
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

/// Returns the position of the entry that covers `address`, or else the position at which it belongs.
fn position_of(entries: &[ReadEntry], address: LinkAddress) -> Result<usize, usize> {
    let position = entries.partition_point(|read| read.function.end <= address.0);
    let is_covered = entries.get(position).is_some_and(|read| read.function.contains(&address.0));
    if is_covered { Ok(position) } else { Err(position) }
}
