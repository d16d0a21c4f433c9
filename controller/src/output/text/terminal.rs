//! Text for a terminal. Names come from jobs and users, so none of them may carry a control code.

use comfy_table::{CellAlignment, ContentArrangement, Table, presets};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

pub const WIDTH: usize = 80;

#[derive(Clone, Copy)]
pub struct Style {
    pub colour: bool,
}

impl Style {
    pub fn bold(self, text: &str) -> String {
        self.paint("1", text)
    }

    pub fn dim(self, text: &str) -> String {
        self.paint("2", text)
    }

    pub fn warning(self, text: &str) -> String {
        self.paint("1;33", text)
    }

    fn paint(self, code: &str, text: &str) -> String {
        if self.colour { format!("\x1b[{code}m{text}\x1b[0m") } else { text.into() }
    }
}

/// Spells out control codes, and the marks that would reorder a line.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// Makes `text` printable and at most `width` columns, keeping both its ends.
pub fn fit(text: &str, width: usize) -> String {
    let text = printable(text);
    if text.width() <= width {
        return text;
    }
    let take = |characters: &mut dyn Iterator<Item = char>, mut room: usize| -> Vec<char> {
        characters
            .take_while(|c| room.checked_sub(c.width().unwrap_or(0)).map(|left| room = left).is_some())
            .collect()
    };
    let tail = width.saturating_sub(1) / 2;
    let start = take(&mut text.chars(), width.saturating_sub(tail + 1));
    start.into_iter().chain(['…']).chain(take(&mut text.chars().rev(), tail).into_iter().rev()).collect()
}

/// Lines of columns, indented. `alignment` has a `<` or `>` for each column.
pub fn columns(alignment: &str, rows: Vec<Vec<String>>) -> Vec<String> {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_content_arrangement(ContentArrangement::Disabled);
    table.add_rows(rows.into_iter().map(|row| row.iter().map(|cell| printable(cell)).collect::<Vec<_>>()));
    for (column, side) in table.column_iter_mut().zip(alignment.chars()) {
        column.set_padding((2, 0)).set_cell_alignment(if side == '>' {
            CellAlignment::Right
        } else {
            CellAlignment::Left
        });
    }
    table.lines().map(|line| line.trim_end().into()).collect()
}

/// Like [`columns`], with the first row as a heading.
pub fn table(alignment: &str, rows: Vec<Vec<String>>, style: Style) -> Vec<String> {
    let mut lines = columns(alignment, rows);
    lines.iter_mut().take(1).for_each(|heading| *heading = style.dim(heading));
    lines
}

/// `text` after `lead`, wrapped to the screen and hanging below its own start.
pub fn wrapped(lead: &str, text: &str) -> Vec<String> {
    let hanging = " ".repeat(lead.width());
    let options = textwrap::Options::new(WIDTH).initial_indent(lead).subsequent_indent(&hanging);
    // Paths and options must stay whole, to be copied.
    let options = options.break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::wrap(&printable(text), options).into_iter().map(Into::into).collect()
}

pub fn joined(lines: Vec<String>) -> String {
    lines.into_iter().map(|line| line + "\n").collect()
}

/// With an empty line between two that have lines.
pub fn sections(sections: impl IntoIterator<Item = Vec<String>>) -> String {
    sections.into_iter().filter(|lines| !lines.is_empty()).map(joined).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_drive_the_terminal() {
        assert_eq!(printable("a\x1b[2J\nb\u{202e}é"), "a\\u{1b}[2J\\nb\\u{202e}é");
    }

    #[test]
    fn a_long_name_keeps_both_ends() {
        assert_eq!(fit("abcdefghij", 7), "abc…hij");
        assert_eq!(fit("日本語日本語", 7), "日…語");
    }
}
