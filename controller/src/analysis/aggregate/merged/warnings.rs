//! Joins the warnings of many windows that differ only in their figures.

use indexmap::IndexMap;
use perftap_common::recording::WindowNumber;

use crate::support::units::count;

const MAX_GROUPS: usize = 20;

#[derive(Default)]
pub struct WarningGroups {
    /// These are by their words, without numbers and units.
    groups: IndexMap<String, Group>,
}

struct Group {
    first_text: String,
    first_window: WindowNumber,
    last_window: WindowNumber,
    windows: usize,
    is_always_alike: bool,
}

impl WarningGroups {
    pub fn add(&mut self, window: WindowNumber, warnings: Vec<String>) {
        for text in warnings {
            let words =
                text.split(' ').filter(|word| word.len() > 3 && !word.contains(|c: char| c.is_ascii_digit()));
            let group = self.groups.entry(words.collect()).or_insert_with(|| Group {
                first_text: text.clone(),
                first_window: window,
                last_window: window,
                windows: 1,
                is_always_alike: true,
            });
            group.windows += usize::from(group.last_window != window);
            group.last_window = window;
            group.is_always_alike &= group.first_text == text;
        }
    }

    /// Returns a warning for each group, given the number of all windows.
    pub fn describe(mut self, all_windows: usize) -> Vec<String> {
        self.groups.sort_by(|_, one, _, other| other.windows.cmp(&one.windows));
        let mut warnings = Vec::new();
        for Group { first_text, first_window, windows, is_always_alike, .. } in
            self.groups.values().take(MAX_GROUPS)
        {
            warnings.push(match windows {
                _ if *windows == all_windows && *is_always_alike => first_text.clone(),
                1 => format!("in window {first_window}: {first_text}"),
                _ => format!(
                    "in window {first_window}, and likewise in {} more: {first_text}",
                    count(*windows as u64 - 1)
                ),
            });
        }
        if let Some(unlisted) = self.groups.values().nth(MAX_GROUPS) {
            let (kinds, window) = (self.groups.len() - MAX_GROUPS, unlisted.first_window);
            warnings.push(format!(
                "the windows have {kinds} more kinds of warning; -w {window} shows one of them"
            ));
        }
        warnings
    }
}
