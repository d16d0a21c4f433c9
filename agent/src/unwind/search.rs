//! Searches a sorted table of functions in a file, without holding the table in memory.

use std::cell::RefCell;

use super::image::{Image, LinkAddress};
use crate::runtime::QuickMap;

const ROW_BYTES: usize = 8;

/// This many cover a table of some hundred thousand functions.
const MAX_PIVOTS: usize = 2048;

/// A binary search reads all the remaining rows at once when no more than this many are left.
const MAX_ROWS_PER_READ: u32 = 256;

/// The start of a function, and the place of its entry.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct IndexRow {
    pub function: LinkAddress,
    pub entry: u64,
}

/// A table whose rows are pairs of 32-bit distances, as in `.eh_frame_hdr` and in Go's `pclntab`.
pub struct SortedTable {
    /// The address of the first row.
    start: u64,
    rows: u32,
    /// The addresses from which a row's two distances count.
    function_base: u64,
    entry_base: u64,
    /// The function of each row at which a search has divided the table. All searches divide it at the same rows.
    pivots: RefCell<QuickMap<u32, LinkAddress>>,
}

impl SortedTable {
    pub fn new(start: u64, rows: u32, function_base: u64, entry_base: u64) -> Self {
        Self { start, rows, function_base, entry_base, pivots: RefCell::default() }
    }

    /// Returns the row of the last function that starts at or before `address`.
    pub fn search(&self, image: &Image, address: LinkAddress) -> Option<IndexRow> {
        let (mut first, mut end) = (0, self.rows);
        while end - first > MAX_ROWS_PER_READ {
            let middle = first.midpoint(end);
            if self.pivot(image, middle)? <= address {
                first = middle;
            } else {
                end = middle;
            }
        }
        let bytes = self.read_rows(image, first, end - first)?;
        let (rows, _) = bytes.as_chunks();
        let after = rows.partition_point(|row| self.decode(row).function <= address);
        Some(self.decode(&rows[after.checked_sub(1)?]))
    }

    fn pivot(&self, image: &Image, row: u32) -> Option<LinkAddress> {
        let mut pivots = self.pivots.borrow_mut();
        if let Some(function) = pivots.get(&row) {
            return Some(*function);
        }
        let function = self.decode(self.read_rows(image, row, 1)?.first_chunk()?).function;
        if pivots.len() < MAX_PIVOTS {
            pivots.insert(row, function);
        }
        Some(function)
    }

    fn read_rows(&self, image: &Image, first: u32, count: u32) -> Option<Vec<u8>> {
        let start = LinkAddress(self.start.checked_add(u64::from(first) * ROW_BYTES as u64)?);
        image.read(start, u64::from(count) * ROW_BYTES as u64)
    }

    fn decode(&self, row: &[u8; ROW_BYTES]) -> IndexRow {
        let (distances, _) = row.as_chunks();
        let add = |base: u64, distance| base.wrapping_add_signed(i32::from_ne_bytes(distance).into());
        IndexRow {
            function: LinkAddress(add(self.function_base, distances[0])),
            entry: add(self.entry_base, distances[1]),
        }
    }
}

/// Does for rows in memory what [`SortedTable::search`] does.
pub fn search_rows(rows: &[IndexRow], address: LinkAddress) -> Option<IndexRow> {
    Some(rows[rows.partition_point(|row| row.function <= address).checked_sub(1)?])
}
