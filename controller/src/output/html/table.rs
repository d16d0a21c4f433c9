//! A table whose numbers are given by step, so that the page can rank its rows in any stretch.

use std::cmp::Reverse;

use serde::Serialize;

use super::steps::ByStep;

#[derive(Default, Serialize)]
pub struct Table {
    /// The table's name in the page's markup and in its address.
    pub id: &'static str,
    pub title: String,
    pub note: &'static str,
    /// The headings of the rows' functions, if they have any, and of their texts.
    pub headings: &'static [&'static str],
    pub columns: Vec<Column>,
    /// These are in the order of the text report.
    pub rows: Vec<Row>,
    /// What the shares are of.
    pub whole: ByStep,
    /// The number of rows that the page does not have.
    pub left_out: usize,
}

/// A column of numbers.
#[derive(Clone, Copy, Serialize)]
pub struct Column {
    pub heading: &'static str,
    pub format: Format,
    /// Whether its amounts are in their true steps. Otherwise the page shows it only for the whole window.
    pub is_timed: bool,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Share,
    Count,
    Time,
    /// A time from `/proc`, which has no digit below a clock tick.
    Ticks,
}

#[derive(Default, Serialize)]
pub struct Row {
    /// The number of the function that a click on the row selects.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub function: Option<u32>,
    /// The name to show in place of the function's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// Some words after the name, which are true of the whole window.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remark: Option<String>,
    pub texts: Vec<String>,
    /// There is one for each column. It is null for what was not measured.
    pub amounts: Vec<Option<ByStep>>,
}

impl Column {
    pub const fn timed(heading: &'static str, format: Format) -> Self {
        Self { heading, format, is_timed: true }
    }

    pub const fn untimed(heading: &'static str, format: Format) -> Self {
        Self { heading, format, is_timed: false }
    }
}

impl Table {
    /// Keeps the first `count` rows, as many of the largest in each column, and as many that stand out in
    /// some step, which is what a stretch ranks first.
    pub fn shorten(&mut self, count: usize) {
        let mut is_kept: Vec<bool> = (0..self.rows.len()).map(|index| index < count).collect();
        let mut keep_largest = |column: usize, measure: fn(&ByStep) -> u64| {
            let mut indexes: Vec<usize> = (0..self.rows.len()).collect();
            indexes.sort_by_cached_key(|row| Reverse(self.rows[*row].amounts[column].as_ref().map(measure)));
            for index in indexes.into_iter().take(count) {
                is_kept[index] = true;
            }
        };
        keep_largest(0, ByStep::peak);
        for column in 1..self.columns.len() {
            keep_largest(column, ByStep::total);
        }
        let mut verdicts = is_kept.iter();
        self.rows.retain(|_| verdicts.next() == Some(&true));
        self.left_out = is_kept.len() - self.rows.len();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_table_keeps_the_row_of_a_spike() {
        let row = |name: &str, amounts| Row {
            texts: vec![name.into()],
            amounts: vec![Some(amounts)],
            ..Row::default()
        };
        let steady = |amount| (0..10).map(|step| (step, amount)).collect();
        let rows = vec![row("hot", steady(5)), row("warm", steady(3)), row("spike", ByStep::untimed(9))];
        let mut table =
            Table { rows, columns: vec![Column::timed("self", Format::Share)], ..Table::default() };
        table.shorten(1);
        assert_eq!(Vec::from_iter(table.rows.iter().map(|row| &*row.texts[0])), ["hot", "spike"]);
        assert_eq!(table.left_out, 1);
    }
}
