//! Fits the names of functions and files into columns, so that a function's own name is the last thing to go.

use unicode_width::UnicodeWidthStr;

use super::layout::{fit, fit_start};
use crate::analysis::{FrameView, Function};
use crate::support::terminal::printable;

/// What follows one of these in a path is the file's name as Python imports it.
const PACKAGE_DIRECTORIES: [&str; 2] = ["/site-packages/", "/dist-packages/"];
const STANDARD_LIBRARY_PREFIX: &str = "/lib/python3.";

/// The name of a C++ operator ends in some of these, as `operator<<` does.
const OPERATOR_SIGNS: [char; 13] = ['<', '>', '=', '!', '+', '-', '*', '/', '%', '&', '|', '^', '~'];

/// Fits a function's name. A Python function's has no file, which [`fit_place`] gives.
pub fn fit_name(function: &Function, width: usize) -> String {
    fit_symbol(function.plain_name(), width)
}

/// Fits a function's module, or for a Python function its file and its first line.
pub fn fit_place(function: &Function, width: usize) -> String {
    match function.python() {
        Some(python) => fit_python_line(&python.file, python.first_line, width),
        None => fit(&function.module, width),
    }
}

/// Fits a function's name where there is no column for its place, as in `heavy (work.py)`.
pub fn fit_name_and_file(function: &Function, width: usize) -> String {
    let with_file =
        function.python().map(|python| printable(&format!("{} ({})", python.name, file_name(&python.file))));
    with_file.filter(|text| text.width() <= width).unwrap_or_else(|| fit_name(function, width))
}

/// Fits a frame's name and its place in the source, as in `exchange (solver.c:88)`.
pub fn fit_frame(frame: &FrameView<'_>, name_width: usize) -> String {
    let name = fit_symbol(frame.name, name_width);
    match frame.file {
        Some(file) => format!("{name} ({})", fit_python_line(file, frame.line, 36)),
        None => name,
    }
}

/// Does the same within a whole width. The name gives way first, since the line is what a reader looks up.
pub fn fit_frame_within(frame: &FrameView<'_>, width: usize) -> String {
    let Some(file) = frame.file else { return fit_symbol(frame.name, width) };
    let place = fit_python_line(file, frame.line, (2 * width / 3).saturating_sub(3));
    let name_width = width.saturating_sub(place.width() + " ()".len());
    let is_too_long = frame.is_python && frame.name.width() > name_width;
    let name = frame.name.rsplit('.').next().filter(|_| is_too_long).unwrap_or(frame.name);
    format!("{} ({place})", fit_symbol(name, name_width))
}

/// Fits a text such as `torch/nn/modules/linear.py:133`. A file that is in no installed package has no directory.
pub fn fit_python_line(file: &str, line: Option<u32>, width: usize) -> String {
    let in_package = PACKAGE_DIRECTORIES.iter().find_map(|directory| Some(file.rsplit_once(directory)?.1));
    let in_standard_library = || Some(file.rsplit_once(STANDARD_LIBRARY_PREFIX)?.1.split_once('/')?.1);
    let frozen_module = || file.strip_prefix("<frozen ")?.strip_suffix('>');
    let file =
        in_package.or_else(in_standard_library).or_else(frozen_module).unwrap_or_else(|| file_name(file));
    fit_path(&line.map_or_else(|| file.into(), |line| format!("{file}:{line}")), width)
}

/// Fits a path by leaving out its first directories.
pub fn fit_path(path: &str, width: usize) -> String {
    let path = printable(path);
    let tails = path.match_indices('/').map(|(slash, _)| format!("…{}", &path[slash..]));
    std::iter::once(path.clone())
        .chain(tails)
        .find(|text| text.width() <= width)
        .unwrap_or_else(|| fit(file_name(&path), width))
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Fits a symbol of any language. It gives up a script's directory, then parameters, template arguments and the
/// return type, and then the outer scopes.
pub fn fit_symbol(symbol: &str, width: usize) -> String {
    let steps: [fn(&str) -> String; 5] = [
        without_directory,
        |name| collapse_groups(name, '(', ')'),
        |name| collapse_groups(name, '<', '>'),
        without_trait,
        without_return_type,
    ];
    let mut name = printable(symbol);
    for step in steps {
        if name.width() <= width {
            return name;
        }
        name = step(&name);
    }
    fit_scopes(&name, width)
}

/// Fits the name of a GPU's kernel. Many are instances of one template, so its first arguments stay and scopes go.
pub fn fit_kernel(symbol: &str, width: usize) -> String {
    let symbol = printable(symbol);
    if symbol.width() <= width || !symbol.contains('<') {
        return fit_symbol(&symbol, width);
    }
    let mut name = String::new();
    for part in symbol.trim_start_matches("void ").replace("(anonymous namespace)::", "").split("::") {
        name.truncate(name.trim_end_matches(|last: char| last.is_alphanumeric() || last == '_').len());
        name += part;
    }
    fit_start(&collapse_groups(&name, '(', ')'), width)
}

/// Turns V8's `JS:*f /src/a.js:3:19` into `JS:*f a.js:3:19`.
fn without_directory(name: &str) -> String {
    match name.split_once(" /").or_else(|| name.split_once(" file:/")) {
        Some((function, path)) => format!("{function} {}", file_name(path)),
        None => name.into(),
    }
}

/// Puts an ellipsis for the contents of each pair of these brackets that follows a name.
fn collapse_groups(name: &str, open: char, close: char) -> String {
    let mut result = String::new();
    let mut depth = 0;
    let mut previous = ' ';
    for character in name.chars() {
        if depth == 0 {
            let follows_name =
                previous.is_alphanumeric() || "_>)]".contains(previous) || (previous, open) == (':', '<');
            let follows_operator = result.trim_end_matches(OPERATOR_SIGNS).ends_with("operator");
            let opens_group = if follows_operator { open == '(' } else { follows_name };
            depth = usize::from(character == open && opens_group);
            result.push(character);
        } else if character == open {
            depth += 1;
        } else if character == close && previous != '-' {
            depth -= 1;
            if depth == 0 {
                if previous != open {
                    result.push('…');
                }
                result.push(close);
            }
        }
        previous = character;
    }
    // Brackets that do not match are no part of a signature.
    if depth == 0 { result } else { name.into() }
}

/// Turns Rust's `<a::Type as b::Trait>::method` into `a::Type::method`.
fn without_trait(name: &str) -> String {
    let parts = || {
        let (own_type, rest) = name.strip_prefix('<')?.split_once(" as ")?;
        Some(format!("{own_type}::{}", rest.split_once(">::")?.1))
    };
    parts().unwrap_or_else(|| name.into())
}

/// Returns the positions in `name` that are inside no brackets and have one of `separators`.
fn outside_brackets<'a>(name: &'a str, separators: &'a [&'a str]) -> impl Iterator<Item = usize> {
    let mut depth = 0_usize;
    name.char_indices().filter_map(move |(index, character)| {
        match character {
            '(' | '<' | '[' | '{' => depth += 1,
            ')' | '>' | ']' | '}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        (depth == 0 && separators.iter().any(|separator| name[index..].starts_with(separator)))
            .then_some(index)
    })
}

/// Leaves out what comes before the last space ahead of the parameters, as C++ and Java have the return type there.
fn without_return_type(name: &str) -> String {
    let Some(parameters) = name.find("(…)").or_else(|| name.find("()")) else { return name.into() };
    let spaces = outside_brackets(&name[..parameters], &[" "]);
    let last_space = spaces.take_while(|space| !name[..*space].ends_with("operator")).last();
    last_space.map_or(name, |space| &name[space + 1..]).into()
}

/// Leaves out outer scopes until the name fits. A closure has no name of its own, so its function's stays.
fn fit_scopes(name: &str, width: usize) -> String {
    // A placeholder such as `libfoo.so+0x15ae0` has no scopes, and the file in a symbol of V8 has none either.
    if name.width() <= width || name.contains("+0x") {
        return fit(name, width);
    }
    let head = &name[..outside_brackets(name, &[" "]).next().unwrap_or(name.len())];
    let mut shortest = name.to_owned();
    let mut is_in_closure = false;
    for start in outside_brackets(head, &["::", ".", "/"]) {
        let scope = name[start..].trim_start_matches([':', '.', '/']);
        is_in_closure |= scope.starts_with(['{', '<']);
        if !is_in_closure {
            shortest = format!("…{}", &name[start..]);
        }
        if shortest.width() <= width {
            return shortest;
        }
    }
    // What follows the own name matters less than the name, so the end is cut and not the middle.
    let own_width = shortest.find(['(', '<', '{', ' ']).map_or(usize::MAX, |end| shortest[..end].width());
    if own_width < width {
        while shortest.width() >= width {
            shortest.pop();
        }
        return format!("{}…", shortest.trim_end_matches('…'));
    }
    fit(&shortest, width)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_keeps_its_first_template_arguments() {
        let cutlass = "void cutlass::Kernel2<cutlass_80_simt_sgemm_256x128_8x4_nn_align1>(cutlass::Params)";
        assert_eq!(fit_kernel(cutlass, 40), "Kernel2<cutlass_80_simt_sgemm_256x128_8…");
        let fill =
            "void at::native::(anonymous namespace)::apply<4, at::native::Fill<float> >(int, at::Array)";
        assert_eq!(fit_kernel(fill, 40), "apply<4, Fill<float> >(…)");
    }

    #[test]
    fn a_long_name_keeps_the_functions_own() {
        for (symbol, expected) in [
            ("short(int)", "short(int)"),
            ("ns::solve(std::vector<double> const&, double) const", "ns::solve(…) const"),
            (
                "void at::native::fill<c10::Half, std::array<char*, 3> >(int, int)",
                "void at::native::fill<…>(…)",
            ),
            (
                "std::tuple<int> (anonymous namespace)::long_namespace::relax(int)",
                "…::long_namespace::relax(…)",
            ),
            (
                "outer::inner::gemm(int)::{lambda(long, long)#1}::operator()(long) const",
                "…::gemm(…)::{lambda(…)#1}::op…",
            ),
            ("std::ostream& geometry::shapes::operator<<(std::ostream&, Point)", "…::shapes::operator<<(…)"),
            ("<alloc::vec::Vec<T,A> as core::ops::drop::Drop>::drop", "alloc::vec::Vec<…>::drop"),
            ("rayon_core::registry::in_worker_cold::{{closure}}", "…::in_worker_cold::{{closure}}"),
            (
                "java.lang.String com.example.shop.Basket.total(java.util.List, int)",
                "….example.shop.Basket.total(…)",
            ),
            ("github.com/example/server/internal/store.(*Index).Lookup", "…/store.(*Index).Lookup"),
            ("JS:*fibonacci /home/user/projects/server/work.js:3:19", "JS:*fibonacci work.js:3:19"),
            ("libtorch_cpu_with_a_long_name.so+0x15ae0", "libtorch_cpu_wi…ame.so+0x15ae0"),
        ] {
            assert_eq!(fit_symbol(symbol, 30), expected);
            assert!((0..60).all(|width| fit_symbol(symbol, width).width() <= width.max(1)), "{symbol}");
        }
    }

    #[test]
    fn a_python_file_is_shown_as_it_is_imported() {
        for (file, expected) in [
            ("/home/user/work.py", "work.py:5"),
            ("/usr/lib/python3.11/json/encoder.py", "json/encoder.py:5"),
            ("/venv/lib/python3.12/site-packages/torch/nn/modules/linear.py", "…/modules/linear.py:5"),
            ("<frozen importlib>", "importlib:5"),
        ] {
            assert_eq!(fit_python_line(file, Some(5), 22), expected);
        }
    }
}
