//! Matches the Python functions of two windows whose source was edited, or was checked out elsewhere, in between.

use std::collections::{BTreeMap, BTreeSet};

use crate::analysis::model::{Function, Window};
use crate::analysis::scripts::{ScriptIndex, ScriptName};

/// Returns the function of B that a function stands for, where the two differ in their line or their directory.
///
/// Functions that only one window has are matched by their name and the name of their file. If that leaves
/// as many in A as in B, they are paired in order. Otherwise they are compared as one.
pub fn find(windows: [&Window; 2]) -> BTreeMap<ScriptName<'_>, ScriptName<'_>> {
    let names = windows.map(python_names);
    let files = names.each_ref().map(|names| BTreeSet::from_iter(names.iter().map(|name| name.file)));
    // Nothing above a function that is still on its line has moved.
    let mut last_unmoved_lines = BTreeMap::new();
    for name in names[0].intersection(&names[1]) {
        let last = last_unmoved_lines.entry(name.file).or_insert(name.line);
        *last = name.line.max(*last);
    }

    let mut groups: BTreeMap<(&str, &str), [Vec<ScriptName<'_>>; 2]> = BTreeMap::new();
    for (side, other) in [(0, 1), (1, 0)] {
        for name in names[side].difference(&names[other]) {
            let last_unmoved_line = last_unmoved_lines.get(&name.file).copied().flatten();
            if !files[other].contains(&name.file) || name.line.is_none() || name.line > last_unmoved_line {
                let file_name = name.file.and_then(|file| file.rsplit('/').next()).unwrap_or_default();
                groups.entry((name.name, file_name)).or_default()[side].push(*name);
            }
        }
    }
    let mut moved = BTreeMap::new();
    for [in_a, in_b] in groups.into_values() {
        if in_a.len() == in_b.len() {
            moved.extend(in_a.into_iter().zip(in_b));
        } else if let (Some(_), Some(first)) = (in_a.first(), in_b.first()) {
            moved.extend(in_a.iter().chain(&in_b).map(|name| (*name, *first)));
        }
    }
    moved
}

fn python_names(window: &Window) -> BTreeSet<ScriptName<'_>> {
    let tables = &window.profile.tables;
    let index = ScriptIndex::new(tables);
    let functions = tables.functions.iter().map(Function::python).zip(&index.by_function);
    functions.filter_map(|(python, script)| python.and(*script)).map(|script| index.names[script]).collect()
}
