//! Finds the lines of a source file that a function spans, from the lines that have its code.
//!
//! Neither the line table nor a Python frame says where a function ends, so this goes by indentation. It only decides
//! which lines without samples are shown.

use std::ops::RangeInclusive;

use super::choice::qualified_name;
use crate::analysis::model::PythonFunction;
use crate::recording::symbols::source_file::SourceFile;

/// A function's name is looked for this many lines before its first code, to allow for parameters and declarations.
const MAX_HEADER_LINES: u32 = 40;

/// Extends the lines that have the code of a native function to its header and its end.
pub fn of_native(source: &SourceFile, symbol: &str, with_code: RangeInclusive<u32>) -> RangeInclusive<u32> {
    let (first, last) = with_code.into_inner();
    let name = qualified_name(symbol);
    let own_name = name.rsplit([':', '.', ' ']).next().unwrap_or_default().trim_end_matches('_');
    let mut before = (first.saturating_sub(MAX_HEADER_LINES)..=first).rev();
    let Some(header) =
        before.find(|number| source.line(*number).is_some_and(|line| has_word(&line, own_name)))
    else {
        return first..=last;
    };
    let Some((after, text)) = next_as_shallow(source, header, last) else { return header..=last };
    let closes = text.trim_start().starts_with('}') || text.trim_start().to_lowercase().starts_with("end");
    header..=if closes { after } else { last }
}

/// Extends the sampled lines of a Python function to its first line and its last.
pub fn of_python(
    source: &SourceFile,
    function: &PythonFunction,
    sampled: RangeInclusive<u32>,
) -> RangeInclusive<u32> {
    let (first, last) = sampled.into_inner();
    let Some(header) = function.first_line.filter(|header| *header <= first) else { return first..=last };
    let last = last.max(find_definition(source, function).unwrap_or(header));
    let mut end = next_as_shallow(source, header, last.saturating_add(1))
        .map_or(source.line_count(), |(after, _)| after - 1);
    while end > last && source.line(end).is_some_and(|line| line.is_empty()) {
        end -= 1;
    }
    header..=end.max(last)
}

/// Returns whether the file lacks the definition of a Python function at the line where the job had it.
pub fn has_moved(source: &SourceFile, function: &PythonFunction) -> bool {
    // A lambda, a comprehension or a module has a name in brackets, which is not in its source.
    !function.name.contains('<')
        && function.first_line.is_some()
        && find_definition(source, function).is_none()
}

/// Returns the line that names a Python function. The first line of one that is decorated is its decorator's.
fn find_definition(source: &SourceFile, function: &PythonFunction) -> Option<u32> {
    let first = function.first_line?;
    let own_name = function.name.rsplit('.').next()?;
    let is_decorated = source.line(first)?.trim_start().starts_with('@');
    let last = if is_decorated { source.line_count() } else { first };
    (first..=last).find(|number| source.line(*number).is_some_and(|line| has_word(&line, own_name)))
}

/// Returns the first line from `start` on that is indented no further than the `header` line, and is no comment of
/// Python, directive of the preprocessor or part of the header.
fn next_as_shallow(source: &SourceFile, header: u32, start: u32) -> Option<(u32, String)> {
    let indentation = |line: &str| line.len() - line.trim_start().len();
    let header_indentation = indentation(&source.line(header)?);
    (start..=source.line_count()).find_map(|number| {
        let line = source.line(number)?;
        let is_statement = !line.is_empty() && !line.trim_start().starts_with(['#', ')', '{']);
        (is_statement && indentation(&line) <= header_indentation).then_some((number, line))
    })
}

fn has_word(line: &str, word: &str) -> bool {
    let mut words = line.split(|character: char| !character.is_alphanumeric() && character != '_');
    !word.is_empty() && words.any(|other| other.eq_ignore_ascii_case(word))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recording::symbols::source_file::Freshness;

    fn source(text: &str) -> SourceFile {
        SourceFile::new("file".into(), text.into(), Freshness::NotModifiedLater)
    }

    #[test]
    fn a_native_function_reaches_from_its_name_to_its_closing_line() {
        let file = source(
            "int other;\nlong sum(int a,\n         int b)\n{\n  a++;\n#if X\n  b++;\n#endif\n}\nint next;\n",
        );
        assert_eq!(of_native(&file, "ns::sum(int, int)", 5..=5), 2..=9);
        assert_eq!(of_native(&file, "ns::sum(int, int)", 4..=9), 2..=9);
        assert_eq!(of_native(&file, "ns::sum::{{closure}}", 5..=7), 5..=7);
    }

    #[test]
    fn a_python_function_reaches_from_its_decorator_to_its_last_statement() {
        let file = source("x = 1\n@cache\ndef burn(\n    n,\n):\n    n += 1\n\n    return n\n\n\nburn(1)\n");
        let function = |first_line| PythonFunction { name: "burn".into(), file: "file".into(), first_line };
        assert_eq!(of_python(&file, &function(Some(2)), 6..=6), 2..=8);
        assert_eq!(of_python(&file, &function(Some(2)), 2..=2), 2..=8);
        assert!(!has_moved(&file, &function(Some(2))) && has_moved(&file, &function(Some(1))));
    }
}
