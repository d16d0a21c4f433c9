//! Joins the markup, the style, the scripts and the data into one file.

use std::io::{self, Write};

use super::data::PageData;
use crate::analysis::Window;
use crate::analysis::diff::Diff;
use crate::output::json::OverviewJson;
use crate::output::text::breakdown::Breakdown;
use crate::recording::filter::Filter;
use crate::recording::read::ReadOptions;

const MARKUP: &str = include_str!("../../../page/page.html");
const STYLE: &str = include_str!("../../../page/page.css");

/// These are joined into one script, in this order, so that they can use each other's names.
const SCRIPTS: [&str; 6] = [
    include_str!("../../../page/dom.js"),
    include_str!("../../../page/tree.js"),
    include_str!("../../../page/flame.js"),
    include_str!("../../../page/panels.js"),
    include_str!("../../../page/gpu.js"),
    include_str!("../../../page/main.js"),
];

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
    ReadOptions { filter, keeps_time_slices: true, ..ReadOptions::default() }
}

pub fn write(page: &Page<'_>, out: &mut dyn Write) -> io::Result<()> {
    let Page { windows, diff, .. } = *page;
    // Every `<` is escaped, so that no name in the data can end the element that holds it.
    let data = serde_json::to_string(&PageData::new(windows, diff))?.replace('<', "\\u003c");
    let (before_scripts, after_body) = MARKUP.split_once("</body>").unwrap_or_default();
    write!(out, "{}", before_scripts.replace("</style>", &format!("{STYLE}</style>")))?;
    writeln!(out, "<script type=\"application/json\" id=\"data\">{data}</script>")?;
    writeln!(out, "<script>\n\"use strict\";\n{}</script>", SCRIPTS.concat())?;
    write!(out, "</body>{after_body}")
}
