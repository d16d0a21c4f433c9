//! Folded stacks, which flame graph tools read: a line such as `thread;outer;inner 12` for each stack.

use std::collections::BTreeMap;
use std::io::{self, Write};

use super::exporter::{ExportRequest, Exporter, Layout};
use super::shared::profile_of;
use crate::output::stacks::{TRUNCATED_FRAME, frame_name};
use crate::support::terminal::printable;

pub const EXPORTER: Exporter = Exporter {
    name: "folded",
    help: "One line for each stack, as flame graph tools read",
    has_timeline: false,
    needs_stacks: true,
    mixes_samples: true,
    is_binary: false,
    supports_off_cpu: true,
    extension: "folded",
    layout: Layout::Appendable,
    write,
};

fn write(request: &ExportRequest<'_>, out: &mut dyn Write) -> io::Result<()> {
    let mut weights: BTreeMap<String, u64> = BTreeMap::new();
    for window in request.windows {
        let profile = profile_of(window, request.is_off_cpu);
        let tables = &profile.tables;
        let names: Vec<String> =
            tables.functions.iter().map(|function| escape(&frame_name(function))).collect();
        for (stack, amount) in &profile.stacks {
            let thread = escape(&tables.thread_names[stack.thread_name as usize]);
            // The fields are gathered innermost first, and written outermost first.
            let mut fields: Vec<&str> =
                tables.drawn_frames(stack.node).map(|frame| &*names[frame.function]).collect();
            if !stack.is_whole {
                fields.push(TRUNCATED_FRAME);
            }
            fields.push(&thread);
            fields.reverse();
            let weight = weights.entry(fields.join(";")).or_default();
            *weight = weight.saturating_add(amount.weight);
        }
    }
    for (stack, weight) in weights {
        writeln!(out, "{stack} {weight}")?;
    }
    Ok(())
}

/// Makes a name safe as a field: not empty, on one line, and without the separator.
fn escape(name: &str) -> String {
    if name.is_empty() { "[unknown]".into() } else { printable(name).replace(';', ":") }
}
