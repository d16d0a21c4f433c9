//! What a page shows, and how its windows must be read.

use crate::analysis::Window;
use crate::analysis::diff::Diff;
use crate::output::json::OverviewJson;
use crate::output::text::breakdown::Breakdown;
use crate::recording::filter::Filter;
use crate::recording::read::ReadOptions;

/// What a page shows.
pub struct Page<'a> {
    /// With a `diff`, these are the two windows that it compares.
    pub windows: &'a [Window],
    pub diff: Option<&'a Diff<'a>>,
    /// The trends of all chosen windows, of which `windows` may be only some.
    pub overview: Option<&'a OverviewJson>,
    /// The function that the page begins with.
    pub function: Option<&'a str>,
    /// The number of rows in a table.
    pub top: usize,
    pub breakdowns: &'a [Breakdown],
}

/// Returns the options with which the windows of a page must be read.
pub fn read_options(filter: Filter) -> ReadOptions {
    ReadOptions { filter, keeps_timeline: true, keeps_time_slices: true, ..ReadOptions::default() }
}
