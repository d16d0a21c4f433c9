//! Joins the markup, the style, the scripts and the data into one file.

use std::io::{self, Write};

use super::data::PageData;
use super::options::Page;

const MARKUP: &str = include_str!("../../../page/page.html");
const STYLE: &str = include_str!("../../../page/page.css");

/// These are joined into one script, in this order, so that they can use each other's names.
const SCRIPTS: &[&str] = &[
    include_str!("../../../page/dom.js"),
    include_str!("../../../page/format.js"),
    include_str!("../../../page/steps.js"),
    include_str!("../../../page/view.js"),
    include_str!("../../../page/charts.js"),
    include_str!("../../../page/tree.js"),
    include_str!("../../../page/moves.js"),
    include_str!("../../../page/compare.js"),
    include_str!("../../../page/flame.js"),
    include_str!("../../../page/flame_panel.js"),
    include_str!("../../../page/callers.js"),
    include_str!("../../../page/heading.js"),
    include_str!("../../../page/counters.js"),
    include_str!("../../../page/time_line.js"),
    include_str!("../../../page/tables.js"),
    include_str!("../../../page/regions.js"),
    include_str!("../../../page/ranks.js"),
    include_str!("../../../page/changes.js"),
    include_str!("../../../page/gpu.js"),
    include_str!("../../../page/windows.js"),
    include_str!("../../../page/main.js"),
];

pub fn write(page: &Page<'_>, out: &mut dyn Write) -> io::Result<()> {
    // Every `<` is escaped, so that no name in the data can end the element that holds it.
    let data = serde_json::to_string(&PageData::new(page))?.replace('<', "\\u003c");
    let (before_scripts, after_body) = MARKUP.split_once("</body>").unwrap_or_default();
    write!(out, "{}", before_scripts.replace("</style>", &format!("{STYLE}</style>")))?;
    writeln!(out, "<script type=\"application/json\" id=\"data\">{data}</script>")?;
    writeln!(out, "<script>\n\"use strict\";\n{}</script>", SCRIPTS.concat())?;
    write!(out, "</body>{after_body}")
}
