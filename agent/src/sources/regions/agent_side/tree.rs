//! A window's tree of regions, which merges the paths of all buffers by name.
//!
//! Regions are numbered in the order in which they are found, so a parent has a lower number than its
//! children. Recording frames refer to regions by these numbers.

use std::collections::HashMap;

use perftap_common::recording::frame::RegionName;

use crate::sources::regions::shared::buffer::RegionBuffer;

/// The most distinct paths that all threads of an agent can have together.
pub const MAX_REGIONS: usize = 16_384;

/// The region that a path's use is charged to. The default stands for being outside every region.
#[derive(Clone, Copy, Default)]
pub struct ResolvedPath {
    pub region: Option<u32>,
    /// Whether the path is past the limit, so that `region` is that of an ancestor.
    pub is_folded: bool,
}

#[derive(Default)]
pub struct RegionTree {
    numbers: HashMap<RegionName, u32>,
    parents: Vec<Option<u32>>,
    /// The regions that have been added since the last call of [`Self::take_new_names`].
    new_names: Vec<RegionName>,
    has_overflowed: bool,
}

impl RegionTree {
    /// Finds the region `name` inside `parent`, and adds it if it is new and there is room.
    pub fn resolve_child(&mut self, parent: ResolvedPath, name: &[u8]) -> ResolvedPath {
        let name = RegionName { parent: parent.region, name: String::from_utf8_lossy(name).into() };
        let count = self.numbers.len();
        if parent.is_folded || (count == MAX_REGIONS && !self.numbers.contains_key(&name)) {
            self.has_overflowed = true;
            return ResolvedPath { is_folded: true, ..parent };
        }
        let region = self.numbers.entry(name).or_insert_with_key(|name| {
            self.new_names.push(name.clone());
            self.parents.push(name.parent);
            count as u32
        });
        ResolvedPath { region: Some(*region), is_folded: false }
    }

    /// Resolves each region that is open in `buffer`, outermost first.
    pub fn resolve_open_regions(&mut self, buffer: &RegionBuffer) -> Vec<ResolvedPath> {
        let mut open = Vec::new();
        for name in buffer.open_names() {
            open.push(self.resolve_child(open.last().copied().unwrap_or_default(), &name));
        }
        open
    }

    /// Returns the parent of each region, indexed by the region's number.
    pub fn parents(&self) -> &[Option<u32>] {
        &self.parents
    }

    pub fn take_new_names(&mut self) -> Vec<RegionName> {
        std::mem::take(&mut self.new_names)
    }

    pub fn is_empty(&self) -> bool {
        self.numbers.is_empty()
    }

    /// Returns whether some path has been charged to an ancestor for lack of room.
    pub fn has_overflowed(&self) -> bool {
        self.has_overflowed
    }
}
