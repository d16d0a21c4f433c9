//! Folded stacks: `thread;outer;inner 12`, one line for each distinct stack.

use std::collections::BTreeMap;
use std::io::{self, Write};

use super::{CUT, qualified};
use crate::analysis::Profile;
use crate::output::text::terminal::printable;

pub fn write<'a>(profiles: impl Iterator<Item = &'a Profile>, out: &mut dyn Write) -> io::Result<()> {
    let mut lines: BTreeMap<String, u64> = BTreeMap::new();
    for profile in profiles {
        let names: Vec<String> =
            profile.code.functions.iter().map(|function| field(&qualified(function))).collect();
        for (stack, amount) in &profile.stacks {
            let thread = field(&profile.code.thread_names[stack.thread_name as usize]);
            let frames = profile
                .code
                .frames(stack.node)
                .collect::<Vec<_>>()
                .into_iter()
                .rev()
                .map(|frame| names[frame.function].as_str());
            let line: Vec<&str> =
                [thread.as_str()].into_iter().chain((!stack.is_whole).then_some(CUT)).chain(frames).collect();
            let weight = lines.entry(line.join(";")).or_default();
            *weight = weight.saturating_add(amount.weight);
        }
    }
    lines.iter().try_for_each(|(stack, weight)| writeln!(out, "{stack} {weight}"))
}

fn field(name: &str) -> String {
    if name.is_empty() { "[unknown]".into() } else { printable(name).replace(';', ":") }
}
