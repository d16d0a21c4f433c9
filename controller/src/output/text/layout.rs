//! Lays text out in tables, wrapped paragraphs and sections.
//!
//! The functions that take names or cells escape them, so their callers need not.

use comfy_table::{CellAlignment, ContentArrangement, Table, presets};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::support::terminal::{Style, printable};
use crate::support::units::count;

/// The number of columns that a report may use, whatever the size of the terminal.
pub const SCREEN_WIDTH: usize = 80;

/// Escapes `text` and shortens it to at most `width` columns, by putting an ellipsis in its middle.
pub fn fit(text: &str, width: usize) -> String {
    let text = printable(text);
    if text.width() <= width {
        return text;
    }
    let tail_width = width.saturating_sub(1) / 2;
    let head = take_columns(text.chars(), width.saturating_sub(tail_width + 1));
    let reversed_tail = take_columns(text.chars().rev(), tail_width);
    head.chars().chain(['…']).chain(reversed_tail.chars().rev()).collect()
}

/// Shortens printable text to at most `width` columns, by putting an ellipsis at its end.
pub fn fit_start(text: &str, width: usize) -> String {
    if text.width() <= width {
        text.into()
    } else {
        take_columns(text.chars(), width.saturating_sub(1)) + "…"
    }
}

/// Returns the first characters that together are at most `width` columns wide.
fn take_columns(characters: impl Iterator<Item = char>, width: usize) -> String {
    let mut taken = String::new();
    let mut taken_width = 0;
    for character in characters {
        taken_width += character.width().unwrap_or(0);
        if taken_width > width {
            break;
        }
        taken.push(character);
    }
    taken
}

/// Returns a row of a table that has these cells.
pub fn row(cells: &[&str]) -> Vec<String> {
    cells.iter().map(|cell| cell.to_string()).collect()
}

/// Returns the cell, or a dash for something that was not measured or that a filter left out.
pub fn or_dash(cell: Option<String>) -> String {
    cell.unwrap_or_else(|| "-".into())
}

/// Returns the cell, with a tilde before it if it is an estimate from a multiplexed event.
pub fn mark_scaled(cell: String, is_scaled: bool) -> String {
    if is_scaled { format!("~{cell}") } else { cell }
}

/// Aligns rows of cells in indented columns. `alignment` has `<` (left) or `>` (right) for each column.
pub fn columns(alignment: &str, rows: Vec<Vec<String>>) -> Vec<String> {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_content_arrangement(ContentArrangement::Disabled);
    for row in rows {
        table.add_row(row.iter().map(|cell| printable(cell)).collect::<Vec<_>>());
    }
    for (column, side) in table.column_iter_mut().zip(alignment.chars()) {
        let side = if side == '>' { CellAlignment::Right } else { CellAlignment::Left };
        column.set_padding((2, 0)).set_cell_alignment(side);
    }
    table.lines().map(|line| line.trim_end().into()).collect()
}

/// Aligns rows as [`columns`] does, and styles the first row as a heading.
pub fn table(alignment: &str, rows: Vec<Vec<String>>, style: Style) -> Vec<String> {
    let mut lines = columns(alignment, rows);
    if let Some(heading) = lines.first_mut() {
        *heading = style.dim(heading);
    }
    lines
}

/// Returns a section that is a [`table`] below a title. The title is not escaped, since it is styled.
pub fn titled_table(title: String, alignment: &str, rows: Vec<Vec<String>>, style: Style) -> Vec<String> {
    let mut lines = vec![title];
    lines.extend(table(alignment, rows, style));
    lines
}

/// Returns the title of a table that shows at most `max_shown` of `total` items, as `--top` has chosen.
pub fn top_title(title: &str, max_shown: usize, total: usize, style: Style) -> String {
    let title = style.bold(title);
    if total > max_shown {
        format!("{title} ({max_shown} of {}; --top shows more)", count(total as u64))
    } else {
        title
    }
}

/// Wraps `text` to the screen. The first line begins with `prefix`, and the others are indented as far.
pub fn wrap(prefix: &str, text: &str) -> Vec<String> {
    let indent = " ".repeat(prefix.width());
    let options = textwrap::Options::new(SCREEN_WIDTH).initial_indent(prefix).subsequent_indent(&indent);
    // Paths and options must stay whole, so that the user can copy them.
    let options = options.break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::wrap(&printable(text), options).into_iter().map(Into::into).collect()
}

/// Joins lines, and ends each of them with a newline.
pub fn join_lines(lines: Vec<String>) -> String {
    lines.into_iter().map(|line| line + "\n").collect()
}

/// Joins the sections that are not empty, with a blank line between them.
pub fn join_sections(sections: impl IntoIterator<Item = Vec<String>>) -> String {
    let texts: Vec<String> = sections.into_iter().filter(|lines| !lines.is_empty()).map(join_lines).collect();
    texts.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_name_keeps_both_ends() {
        assert_eq!(fit("abcdefghij", 7), "abc…hij");
        assert_eq!(fit("日本語日本語", 7), "日…語");
    }
}
