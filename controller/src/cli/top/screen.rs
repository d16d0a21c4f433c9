//! Draws a scene, at any size.

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length, Max};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, Borders, Paragraph, Row, Table, TableState, Wrap};

use super::panel::Panel;
use super::worker::Scene;
use crate::output::text::terminal::{fit, printable};

const KEYS: &str = "space open or close  l label  d diff the last two  ↑↓ session  q quit";
const BAR_WIDTH: u16 = 10;

/// A counter's name, total and rate.
const COUNTER_WIDTHS: [u16; 3] = [16, 9, 11];
const COUNTER_WIDTH: u16 = 40;

pub fn draw(frame: &mut Frame<'_>, scene: &Scene, typing: Option<&str>, has_colour: bool) {
    let accent = if has_colour { Style::new().fg(Color::Cyan) } else { Style::new() };
    let listed =
        Length(scene.sessions.len().clamp(1, usize::from(frame.area().height / 4).max(1)) as u16 + 1);
    let told = Length((!scene.message.is_empty()).into());
    let [sessions, body, message, footer] =
        Layout::vertical([listed, Fill(1), told, Length(1)]).areas(frame.area());
    let rows = scene.sessions.iter().map(|cells| row(cells, &[1, 2, 3]));
    let table = Table::new(rows, [Max(22), Length(6), Length(5), Length(9), Fill(1)]).column_spacing(2);
    let table = table
        .header(row(&["session", "agents", "CPUs", "memory", "state"], &[1, 2, 3]).dim())
        .row_highlight_style(accent.bold())
        .highlight_symbol("> ");
    frame.render_stateful_widget(table, sessions, &mut TableState::new().with_selected(scene.selected));

    let section = |title: &str| {
        Block::new()
            .borders(Borders::TOP)
            .border_style(Style::new().dim())
            .title(Line::from(format!(" {} ", printable(title))).style(accent.not_dim().bold()))
    };
    match (&scene.diff, &scene.panel) {
        (Some(diff), _) => {
            frame.render_widget(Paragraph::new(diff.as_str()).block(section("The last two windows")), body)
        }
        (None, Some(panel)) => {
            frame.render_widget(section(&panel.title), body);
            draw_panel(frame, panel, section("").inner(body), accent);
        }
        (None, None) => {
            let hint = if scene.sessions.is_empty() {
                "There is no live session yet. Launch a job with `perftap run -- CMD`."
            } else {
                "Space opens a window."
            };
            frame.render_widget(
                Paragraph::new(hint).wrap(Wrap { trim: true }).block(section("No window")),
                body,
            );
        }
    }
    let line = match typing {
        Some(label) => Line::from(format!("label: {}_", printable(label))).bold(),
        None => Line::from(KEYS).dim(),
    };
    frame.render_widget(printable(&scene.message).bold(), message);
    frame.render_widget(line, footer);
}

/// `numbers` are the columns to align to the right.
fn row<'a>(cells: &[impl AsRef<str>], numbers: &[usize]) -> Row<'a> {
    let cell = |(column, text): (usize, &_)| {
        let line = Line::from(printable(AsRef::<str>::as_ref(text)));
        if numbers.contains(&column) { line.right_aligned() } else { line }
    };
    Row::new(cells.iter().enumerate().map(cell))
}

fn draw_panel(frame: &mut Frame<'_>, panel: &Panel, area: Rect, accent: Style) {
    let columns = usize::from(area.width / COUNTER_WIDTH).max(1);
    let height = panel.counters.len().div_ceil(columns).min(usize::from(area.height / 2)).max(1);
    let [counters, functions] = Layout::vertical([Length(height as u16), Fill(1)]).spacing(1).areas(area);
    let places = Layout::horizontal(vec![Length(COUNTER_WIDTH); columns]).split(counters);
    for (some, place) in panel.counters.chunks(height).zip(places.iter()) {
        frame.render_widget(
            Table::new(some.iter().map(|cells| row(cells, &[1, 2])), COUNTER_WIDTHS.map(Length)),
            *place,
        );
    }

    let [bars, names] =
        Layout::horizontal([Length(if area.width >= 70 { BAR_WIDTH + 1 } else { 0 }), Fill(1)])
            .areas(functions);
    let bar = |(share, _): &(f64, _)| Line::from("█".repeat((share * f64::from(BAR_WIDTH)).round() as usize));
    frame.render_widget(
        Paragraph::new(
            [Line::default()].into_iter().chain(panel.functions.iter().map(bar)).collect::<Vec<_>>(),
        )
        .style(accent),
        bars,
    );
    let module_width = names.width / 5;
    let name_width = usize::from(names.width.saturating_sub(module_width + 18)).max(1);
    let rows = panel
        .functions
        .iter()
        .map(|(_, [own, total, name, module])| row(&[own, total, &fit(name, name_width), module], &[0, 1]));
    let table = Table::new(rows, [Length(6), Length(6), Fill(1), Length(module_width)]).column_spacing(2);
    frame.render_widget(table.header(row(&["self", "total", "function", "module"], &[0, 1]).dim()), names);
}
