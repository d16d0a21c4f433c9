//! The JSON of `report --json` on one line, with every stack added.

use std::io::{self, Write};

use super::exporter::{ExportRequest, Exporter, Layout};
use super::shared::session_name;
use crate::output::json::ReportJson;

pub const EXPORTER: Exporter = Exporter {
    name: "json",
    help: "As `report --json`, with every stack",
    has_timeline: false,
    needs_stacks: false,
    mixes_samples: false,
    is_binary: false,
    supports_off_cpu: false,
    extension: "json",
    layout: Layout::Appendable,
    write,
};

fn write(request: &ExportRequest<'_>, out: &mut dyn Write) -> io::Result<()> {
    let report = ReportJson::with_stacks(session_name(request.windows), request.windows);
    serde_json::to_writer(&mut *out, &report)?;
    writeln!(out)
}
