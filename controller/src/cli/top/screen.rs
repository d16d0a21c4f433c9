//! Draws a scene on a terminal of any size.

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length, Max};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, Borders, Paragraph, Row, Table, TableState, Wrap};

use super::scene::{CounterRow, FunctionRow, Scene, SessionRow};
use crate::output::text::names::{fit_path, fit_symbol};
use crate::support::terminal::printable;

const KEY_HELP: &str = "space open or close  l label  d diff the last two  ↑↓ session  q quit";

/// The width of the bar of a function that has every sample.
const BAR_WIDTH: u16 = 10;
/// A narrower terminal shows no bars.
const MIN_WIDTH_FOR_BARS: u16 = 70;

/// The widths of a counter's name, total and rate.
const COUNTER_CELL_WIDTHS: [u16; 3] = [16, 9, 11];
/// The width of one column of counters, with its margin.
const COUNTER_COLUMN_WIDTH: u16 = 40;

/// The width of a function's self or total share.
const SHARE_WIDTH: u16 = 6;
const COLUMN_SPACING: u16 = 2;

/// Draws `scene`. The last line shows `typed_label` while there is one, and otherwise the keys.
pub fn draw(frame: &mut Frame<'_>, scene: &Scene, typed_label: Option<&str>, has_colour: bool) {
    let accent = if has_colour { Style::new().fg(Color::Cyan) } else { Style::new() };
    let max_session_rows = usize::from(frame.area().height / 4).max(1);
    let sessions_height = Length(scene.sessions.len().clamp(1, max_session_rows) as u16 + 1);
    let message_height = Length((!scene.message.is_empty()).into());
    let [sessions, body, message, footer] =
        Layout::vertical([sessions_height, Fill(1), message_height, Length(1)]).areas(frame.area());
    draw_sessions(frame, scene, sessions, accent);
    draw_body(frame, scene, body, accent);
    frame.render_widget(printable(&scene.message).bold(), message);
    let last_line = match typed_label {
        Some(label) => Line::from(format!("label: {}_", printable(label))).bold(),
        None => Line::from(KEY_HELP).dim(),
    };
    frame.render_widget(last_line, footer);
}

fn draw_sessions(frame: &mut Frame<'_>, scene: &Scene, area: Rect, accent: Style) {
    let numeric = [1, 2, 3];
    let rows = scene.sessions.iter().map(|SessionRow { name, agents, busy_cpus, memory, state }| {
        row(&[name, agents, busy_cpus, memory, state], &numeric)
    });
    let table = Table::new(rows, [Max(22), Length(6), Length(5), Length(9), Fill(1)])
        .column_spacing(COLUMN_SPACING)
        .header(row(&["session", "agents", "CPUs", "memory", "state"], &numeric).dim())
        .row_highlight_style(accent.bold())
        .highlight_symbol("> ");
    frame.render_stateful_widget(table, area, &mut TableState::new().with_selected(scene.selected));
}

/// Draws the diff, or else the latest window, or else a hint.
fn draw_body(frame: &mut Frame<'_>, scene: &Scene, area: Rect, accent: Style) {
    let section = |title: &str| {
        Block::new()
            .borders(Borders::TOP)
            .border_style(Style::new().dim())
            .title(Line::from(format!(" {} ", printable(title))).style(accent.not_dim().bold()))
    };
    if let Some(diff) = &scene.diff {
        frame.render_widget(Paragraph::new(diff.as_str()).block(section("The last two windows")), area);
    } else if let Some(panel) = &scene.panel {
        let block = section(&panel.title);
        let inner = block.inner(area);
        frame.render_widget(block, area);
        let below_counters = draw_counters(frame, &panel.counters, inner);
        draw_functions(frame, &panel.functions, below_counters, accent);
    } else {
        let hint = if scene.sessions.is_empty() {
            "There is no live session yet. Launch a job with `perftap run -- CMD`."
        } else {
            "Space opens a window."
        };
        frame.render_widget(Paragraph::new(hint).wrap(Wrap { trim: true }).block(section("No window")), area);
    }
}

/// Draws the counters in as many columns as fit, in at most the upper half of `area`. Returns the rest.
fn draw_counters(frame: &mut Frame<'_>, counters: &[CounterRow], area: Rect) -> Rect {
    let column_count = usize::from(area.width / COUNTER_COLUMN_WIDTH).max(1);
    let height = counters.len().div_ceil(column_count).min(usize::from(area.height / 2)).max(1);
    let [used, rest] = Layout::vertical([Length(height as u16), Fill(1)]).spacing(1).areas(area);
    let columns = Layout::horizontal(vec![Length(COUNTER_COLUMN_WIDTH); column_count]).split(used);
    for (counters, column) in counters.chunks(height).zip(columns.iter()) {
        let rows = counters.iter().map(|CounterRow { name, total, rate }| row(&[name, total, rate], &[1, 2]));
        frame.render_widget(Table::new(rows, COUNTER_CELL_WIDTHS.map(Length)), *column);
    }
    rest
}

fn draw_functions(frame: &mut Frame<'_>, functions: &[FunctionRow], area: Rect, accent: Style) {
    let bars_width = if area.width >= MIN_WIDTH_FOR_BARS { BAR_WIDTH + 1 } else { 0 };
    let [bars_area, table_area] = Layout::horizontal([Length(bars_width), Fill(1)]).areas(area);
    // The first line is beside the table's header.
    let mut bars = vec![Line::default()];
    for function in functions {
        bars.push(Line::from("█".repeat((function.bar_length * f64::from(BAR_WIDTH)).round() as usize)));
    }
    frame.render_widget(Paragraph::new(bars).style(accent), bars_area);

    let module_width = table_area.width / 5;
    let other_columns_width = module_width + 2 * SHARE_WIDTH + 3 * COLUMN_SPACING;
    let name_width = usize::from(table_area.width.saturating_sub(other_columns_width)).max(1);
    let numeric = [0, 1];
    let rows = functions.iter().map(|FunctionRow { self_share, total_share, name, module, .. }| {
        row(
            &[self_share, total_share, &fit_symbol(name, name_width), &fit_path(module, module_width.into())],
            &numeric,
        )
    });
    let table = Table::new(rows, [Length(SHARE_WIDTH), Length(SHARE_WIDTH), Fill(1), Length(module_width)])
        .column_spacing(COLUMN_SPACING)
        .header(row(&["self", "total", "function", "module"], &numeric).dim());
    frame.render_widget(table, table_area);
}

/// Returns a row of `cells`, of which those at the indexes `numeric` are aligned to the right.
fn row<'a>(cells: &[&str], numeric: &[usize]) -> Row<'a> {
    Row::new(cells.iter().enumerate().map(|(column, text)| {
        let line = Line::from(printable(text));
        if numeric.contains(&column) { line.right_aligned() } else { line }
    }))
}
