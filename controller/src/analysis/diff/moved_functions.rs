//! Matches the Python functions of two windows whose source was edited, or was checked out elsewhere, in between.

use std::collections::{BTreeMap, BTreeSet};

use crate::analysis::model::{Function, Window};
use crate::analysis::scripts::{ScriptIndex, ScriptName};

/// The Python functions that are in another place in B than in A.
#[derive(Default)]
pub struct Moves<'a> {
    /// The function of B that a function stands for.
    pub functions: BTreeMap<ScriptName<'a>, ScriptName<'a>>,
    /// The directories of A and B that are taken for two checkouts of one source.
    pub directories: BTreeSet<[&'a str; 2]>,
}

/// Matches the functions that only one window has, by their name and their file. If that leaves as many in A as in
/// B, they are paired in order. Otherwise they are compared as one.
pub fn find(windows: [&Window; 2]) -> Moves<'_> {
    let names = windows.map(python_names);
    let files = names.each_ref().map(|names| BTreeSet::from_iter(names.iter().filter_map(|name| name.file)));
    let moved_files = find_moved_files(&files);
    // Nothing above a function that is still on its line has moved.
    let mut last_unmoved_lines = BTreeMap::new();
    for name in names[0].intersection(&names[1]) {
        let last = last_unmoved_lines.entry(name.file).or_insert(name.line);
        *last = name.line.max(*last);
    }

    let mut groups: BTreeMap<(&str, &str), [Vec<ScriptName<'_>>; 2]> = BTreeMap::new();
    for (side, other) in [(0, 1), (1, 0)] {
        for name in names[side].difference(&names[other]) {
            if name.line.is_none() || name.line > last_unmoved_lines.get(&name.file).copied().flatten() {
                let file = name.file.unwrap_or_default();
                groups.entry((name.name, moved_files.get(file).unwrap_or(&file))).or_default()[side]
                    .push(*name);
            }
        }
    }
    let mut moves = Moves::default();
    for [in_a, in_b] in groups.into_values() {
        let (Some(first_in_a), Some(&first_in_b)) = (in_a.first(), in_b.first()) else { continue };
        if let (Some(file_in_a), Some(file_in_b)) = (first_in_a.file, first_in_b.file)
            && file_in_a != file_in_b
        {
            moves.directories.insert(differing_directories(file_in_a, file_in_b));
        }
        if in_a.len() == in_b.len() {
            moves.functions.extend(in_a.into_iter().zip(in_b));
        } else {
            moves.functions.extend(in_a.iter().chain(&in_b).map(|name| (*name, first_in_b)));
        }
    }
    moves
}

/// Returns the file of B that each file of A has become in another checkout. That is the one whose path has the
/// longest end in common with it. A directory that has a file of both windows is no other checkout.
fn find_moved_files<'a>([in_a, in_b]: &[BTreeSet<&'a str>; 2]) -> BTreeMap<&'a str, &'a str> {
    let file_name = |file: &'a str| file.rsplit('/').next().unwrap_or(file);
    let mut new_by_name: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for file in in_b.difference(in_a) {
        new_by_name.entry(file_name(file)).or_default().push(file);
    }
    let common = BTreeSet::from_iter(in_a.intersection(in_b).copied());
    let has_common_file = |directory: &str| {
        !directory.is_empty()
            && common.range(directory..).next().is_some_and(|file| file.starts_with(directory))
    };
    let mut moved = BTreeMap::new();
    for old in in_a.difference(in_b) {
        let namesakes = new_by_name.get(file_name(old)).into_iter().flatten();
        if let Some(new) = namesakes.min_by_key(|new| differing_directories(old, new)[0].len())
            && !differing_directories(old, new).into_iter().any(has_common_file)
        {
            moved.insert(*old, *new);
        }
    }
    moved
}

/// Returns what is left of two paths without the components at their ends that they have in common.
fn differing_directories<'a>(one: &'a str, other: &'a str) -> [&'a str; 2] {
    let components = one.split_inclusive('/').rev().zip(other.split_inclusive('/').rev());
    let length: usize = components.take_while(|(a, b)| a == b).map(|(component, _)| component.len()).sum();
    [one, other].map(|path| &path[..path.len() - length])
}

fn python_names(window: &Window) -> BTreeSet<ScriptName<'_>> {
    let tables = &window.profile.tables;
    let index = ScriptIndex::new(tables);
    let functions = tables.functions.iter().map(Function::python).zip(&index.by_function);
    functions.filter_map(|(python, script)| python.and(*script)).map(|script| index.names[script]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn moved(in_a: &'static str, in_b: &'static str) -> Vec<(&'static str, &'static str)> {
        find_moved_files(&[in_a, in_b].map(|files| files.split(' ').collect())).into_iter().collect()
    }

    #[test]
    fn the_files_of_another_checkout_are_matched_by_their_paths_within_it() {
        assert_eq!(
            moved(
                "/old/a/utils.py /old/b/utils.py /lib/os.py",
                "/old/2/b/utils.py /old/2/a/utils.py /lib/os.py"
            ),
            [("/old/a/utils.py", "/old/2/a/utils.py"), ("/old/b/utils.py", "/old/2/b/utils.py")]
        );
    }

    #[test]
    fn a_namesake_in_another_package_is_another_file() {
        assert_eq!(moved("/src/a/utils.py /src/a/io.py", "/src/b/utils.py /src/a/io.py"), []);
    }
}
