//! Searches a sorted table of functions in a file, without holding the table in memory.

use super::image::{Image, LinkAddress};

const ROW_BYTES: u64 = 8;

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
    pub start: u64,
    pub rows: u32,
    /// The addresses from which a row's two distances count.
    pub function_base: u64,
    pub entry_base: u64,
}

impl SortedTable {
    /// Returns the row of the last function that starts at or before `address`.
    pub fn search(&self, image: &Image, address: LinkAddress) -> Option<IndexRow> {
        let (mut first, mut end) = (0, self.rows);
        while end - first > MAX_ROWS_PER_READ {
            let middle = first.midpoint(end);
            if self.read_rows(image, middle, 1)?.first()?.function <= address {
                first = middle;
            } else {
                end = middle;
            }
        }
        self.read_rows(image, first, end - first)?
            .into_iter()
            .take_while(|row| row.function <= address)
            .last()
    }

    fn read_rows(&self, image: &Image, first: u32, count: u32) -> Option<Vec<IndexRow>> {
        let start = LinkAddress(self.start.checked_add(u64::from(first) * ROW_BYTES)?);
        let bytes = image.read(start, u64::from(count) * ROW_BYTES)?;
        let add =
            |base: u64, distance: &[u8; 4]| base.wrapping_add_signed(i32::from_ne_bytes(*distance).into());
        let (distances, _) = bytes.as_chunks();
        let (pairs, _) = distances.as_chunks();
        let to_row = |[function, entry]: &[[u8; 4]; 2]| IndexRow {
            function: LinkAddress(add(self.function_base, function)),
            entry: add(self.entry_base, entry),
        };
        Some(pairs.iter().map(to_row).collect())
    }
}

/// Does for rows in memory what [`SortedTable::search`] does.
pub fn search_rows(rows: &[IndexRow], address: LinkAddress) -> Option<IndexRow> {
    Some(rows[rows.partition_point(|row| row.function <= address).checked_sub(1)?])
}
