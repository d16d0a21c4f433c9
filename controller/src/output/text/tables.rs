//! What the user has asked of a report's tables.

use crate::analysis::lines::SortOrder;
use crate::recording::filter::Filter;

#[derive(Clone, Default)]
pub struct TableOptions {
    /// The number of rows that each table has at most. Without it, each has a length that suits it.
    pub top: Option<usize>,
    pub sort: Option<SortOrder>,
    /// The filter that the window was read with, for the tables that are not made from its samples.
    pub filter: Filter,
}

impl TableOptions {
    /// The length of the main tables of a report.
    pub const DEFAULT_ROWS: usize = 20;

    /// Returns the number of rows of a table that has `default` of them without `--top`.
    pub fn rows_or(&self, default: usize) -> usize {
        self.top.unwrap_or(default)
    }

    pub fn order(&self) -> SortOrder {
        self.sort.unwrap_or_default()
    }

    pub fn max_rows(&self) -> usize {
        self.rows_or(Self::DEFAULT_ROWS)
    }
}
