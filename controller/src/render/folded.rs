//! Folded stacks: `thread;outer;inner 12`, one line for each distinct stack.

use std::collections::BTreeMap;
use std::io::{self, Write};

use super::text::printable;
use crate::analysis::{Function, Window};

/// Stands where the root of a cut stack would be, so that it is not drawn as if it were whole.
const CUT: &str = "[truncated]";

pub fn write(windows: &[Window], out: &mut dyn Write) -> io::Result<()> {
    let mut lines: BTreeMap<String, u64> = BTreeMap::new();
    for profile in windows.iter().map(|window| &window.profile) {
        let names: Vec<String> = profile.functions.iter().map(function).collect();
        for stack in &profile.stacks {
            let thread = field(&stack.thread);
            let frames = stack.frames.iter().rev().map(|frame| names[frame.function].as_str());
            let line: Vec<&str> =
                [thread.as_str()].into_iter().chain((!stack.is_whole).then_some(CUT)).chain(frames).collect();
            let weight = lines.entry(line.join(";")).or_default();
            *weight = weight.saturating_add(stack.weight);
        }
    }
    lines.iter().try_for_each(|(stack, weight)| writeln!(out, "{stack} {weight}"))
}

/// The format has no place for a module, so one is named where the function is not.
fn function(function: &Function) -> String {
    match function.name.as_str() {
        "[unknown]" if function.module != function.name => {
            field(&format!("[unknown in {}]", function.module))
        }
        name => field(name),
    }
}

fn field(name: &str) -> String {
    if name.is_empty() { "[unknown]".into() } else { printable(name).replace(';', ":") }
}
