//! Joins the markup, the style, the scripts and the data into one file.

use std::io::{self, Write};

use super::data::PageData;
use crate::analysis::Window;
use crate::analysis::diff::Diff;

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

/// Writes the page. With a `diff`, `windows` must be the two windows that it compares.
pub fn write(windows: &[Window], diff: Option<&Diff<'_>>, out: &mut dyn Write) -> io::Result<()> {
    // Every `<` is escaped, so that no name in the data can end the element that holds it.
    let data = serde_json::to_string(&PageData::new(windows, diff))?.replace('<', "\\u003c");
    let (before_scripts, after_body) = MARKUP.split_once("</body>").unwrap_or_default();
    write!(out, "{}", before_scripts.replace("</style>", &format!("{STYLE}</style>")))?;
    writeln!(out, "<script type=\"application/json\" id=\"data\">{data}</script>")?;
    writeln!(out, "<script>\n\"use strict\";\n{}</script>", SCRIPTS.concat())?;
    write!(out, "</body>{after_body}")
}
