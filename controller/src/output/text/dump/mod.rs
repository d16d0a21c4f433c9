//! The text of a dump. Its first lines give the answer, and the stacks follow.

mod headlines;
mod threads;

use std::cmp::Reverse;

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::layout::{self, fit};
use super::names::{fit_frame_within, fit_python_line, fit_symbol};
use crate::analysis::dump::{self, Place, ThreadGroup, ThreadIndex};
use crate::analysis::{Dump, FrameView};
use crate::support::terminal::Style;
use crate::support::units::plural;
use threads::{describe_threads, describe_waits};

pub use headlines::headlines;

const MAX_FRAMES: usize = 40;

pub fn render(dump: &Dump, style: Style) -> String {
    let places = dump::find_places(dump);
    let index = ThreadIndex::new(dump);
    let groups = dump::group_threads(dump, &places, &index);
    let (idle, active): (Vec<_>, Vec<_>) = groups.iter().partition(|group| group.is_idle);
    // A headline is not wrapped, so that it can be searched for and copied.
    let mut sections =
        vec![headlines::describe(dump, &places, &index).iter().map(|line| style.bold(line)).collect()];
    for group in active {
        let mut lines = layout::wrap("", &describe_threads(&group.threads));
        for wait in describe_waits(dump, &index, &group.threads) {
            lines.extend(layout::wrap("  - ", &wait));
        }
        lines.extend(render_frames(group.place));
        sections.push(lines);
    }
    sections.push(render_idle(&idle, style));
    if !dump.warnings.is_empty() {
        let warnings = dump.warnings.iter().flat_map(|warning| layout::wrap("  - ", warning));
        sections.push([style.warning("Not seen")].into_iter().chain(warnings).collect());
    }
    layout::join_sections(sections)
}

fn render_frames(place: &Place<'_>) -> Vec<String> {
    let mut rows = Vec::new();
    for (FrameView { name, module, file, line, .. }, is_guessed) in place.frames.iter().take(MAX_FRAMES) {
        let source = file.map_or_else(|| fit(module, 30), |file| fit_python_line(file, *line, 30));
        let name =
            if *is_guessed { format!("{} [guessed]", fit_symbol(name, 34)) } else { fit_symbol(name, 44) };
        rows.push(vec![format!("  {name}"), if name == *module { String::new() } else { source }]);
    }
    if place.frames.len() > MAX_FRAMES {
        rows.push(vec![format!("  ({} more, which --json lists)", place.frames.len() - MAX_FRAMES)]);
    } else if place.is_cut {
        rows.push(vec!["  [truncated]".into()]);
    } else if rows.is_empty() {
        rows.push(vec!["  (no stack)".into()]);
    }
    layout::columns("<<", rows)
}

fn render_idle(groups: &[&ThreadGroup<'_, '_>], style: Style) -> Vec<String> {
    if groups.is_empty() {
        return Vec::new();
    }
    let total = groups.iter().map(|group| group.threads.len()).sum();
    let mut lines = vec![format!("{} ({})", style.bold("Idle"), plural(total, "thread", "threads"))];
    // Stacks that differ only in frames which are not shown share a row.
    let mut counts = IndexMap::<(String, String), usize, RandomState>::default();
    for group in groups {
        let Place { call, caller, outer_caller, .. } = group.place;
        let call = call.map(|call| fit_frame_within(&call, 22));
        let caller = outer_caller.or(*caller).map(|caller| fit_frame_within(&caller, 30));
        let site = Vec::from_iter(call.into_iter().chain(caller)).join(" < ");
        *counts.entry((fit(&group.threads[0].name, 16), site)).or_default() += group.threads.len();
    }
    counts.sort_by_key(|_, count| Reverse(*count));
    let rows = counts.into_iter().map(|((name, site), count)| vec![count.to_string(), name, site]);
    lines.extend(layout::columns("><<", rows.collect()));
    lines
}
