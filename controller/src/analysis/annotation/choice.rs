//! Finds the functions that a user may mean by a name.

use std::cmp::Reverse;

use crate::analysis::hotness::{self, Hotness};
use crate::analysis::model::{Function, Profile};

/// A report puts this for what it leaves out of a long name.
const ELLIPSIS: char = '…';

/// How well a name fits a function, from the worst to the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    Part,
    /// It lacks some of the outer scopes.
    OwnName,
    /// It lacks only the parameters, template arguments or return type.
    QualifiedName,
    Whole,
    /// A Python function comes before a native one of the same name, such as the interpreter's `main`.
    PythonOwnName,
    PythonQualifiedName,
}

/// Returns the sampled functions that `name` fits best, by their total. `module` is the beginning of their module's name.
pub fn find_candidates<'a>(profile: &'a Profile, name: &str, module: Option<&str>) -> Vec<Hotness<'a>> {
    // A report writes a function as `host > inlined` if most of its samples are in that inlined one.
    let host = name.split_once(" > ").map(|(host, _)| host);
    for name in [name].into_iter().chain(host) {
        let mut candidates = Vec::new();
        for hotness in hotness::by_function(profile) {
            if module.is_none_or(|module| hotness.function.module.starts_with(module))
                && let Some(fit) = fit(hotness.function, name.trim())
            {
                candidates.push(((fit, module == Some(&hotness.function.module)), hotness));
            }
        }
        let Some(best) = candidates.iter().map(|(rank, _)| *rank).max() else { continue };
        candidates.retain(|(rank, _)| *rank == best);
        candidates.sort_by_key(|(_, hotness)| Reverse(hotness.total.weight));
        return candidates.into_iter().map(|(_, hotness)| hotness).collect();
    }
    Vec::new()
}

fn fit(function: &Function, name: &str) -> Option<Fit> {
    if function.python().is_some() && function.is_called(name) {
        let is_qualified = function.plain_name() == name || function.name == name;
        return Some(if is_qualified { Fit::PythonQualifiedName } else { Fit::PythonOwnName });
    }
    fit_symbol(&function.name, name)
}

fn fit_symbol(symbol: &str, name: &str) -> Option<Fit> {
    if symbol == name {
        return Some(Fit::Whole);
    }
    if has_in_order(symbol, name.split(ELLIPSIS)) {
        let qualified = qualified_name(symbol);
        // Fortran adds an underscore to the name of a procedure outside a module.
        let scopes = qualified.strip_suffix(name).or_else(|| qualified.strip_suffix('_')?.strip_suffix(name));
        return Some(match scopes {
            Some(scopes) if scopes.is_empty() || scopes.ends_with(' ') => Fit::QualifiedName,
            Some(scopes) if scopes.ends_with([':', '.', '/']) => Fit::OwnName,
            _ => Fit::Part,
        });
    }
    // Fortran ignores case, and a scope such as `Grid::relax` may have template arguments in the symbol.
    qualified_name(symbol).to_lowercase().contains(&name.to_lowercase()).then_some(Fit::Part)
}

fn has_in_order<'a>(mut text: &str, parts: impl Iterator<Item = &'a str>) -> bool {
    for part in parts {
        let Some((_, rest)) = text.split_once(part) else { return false };
        text = rest;
    }
    true
}

/// Returns a symbol without what is in brackets, and without the qualifiers of a C++ method.
pub(super) fn qualified_name(symbol: &str) -> String {
    let mut name = String::new();
    let mut depth = 0_usize;
    for character in symbol.chars() {
        match character {
            '(' | '<' | '[' => depth += 1,
            ')' | '>' | ']' => depth = depth.saturating_sub(1),
            _ if depth == 0 => name.push(character),
            _ => {}
        }
    }
    name.trim_end_matches([' ', '&']).trim_end_matches(" const").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_fits_better_the_more_of_a_symbol_it_has() {
        for (symbol, name, expected) in [
            ("relax", "relax", Some(Fit::Whole)),
            ("relax(std::vector<double> const&)", "relax", Some(Fit::QualifiedName)),
            ("void grid::relax<long>(long) const", "grid::relax", Some(Fit::QualifiedName)),
            ("relax_", "relax", Some(Fit::QualifiedName)),
            ("<app::Grid as app::Solve>::relax", "relax", Some(Fit::OwnName)),
            ("example.com/grid.(*Grid).relax", "relax", Some(Fit::OwnName)),
            ("app::relax::{{closure}}", "relax", Some(Fit::Part)),
            ("prerelax", "relax", Some(Fit::Part)),
            ("ns::Grid<double>::relax(int)", "Grid::relax", Some(Fit::Part)),
            ("ns::Grid<double>::relax(int)", "…::Grid<…>::relax(…)", Some(Fit::Part)),
            ("solver::relax", "RELAX", Some(Fit::Part)),
            ("sweep", "relax", None),
        ] {
            assert_eq!(fit_symbol(symbol, name), expected, "{name} in {symbol}");
        }
    }
}
