//! The sections of `annotate`: a function's source and its instructions, each with their shares.
//!
//! Code cannot be wrapped, so these lines may be wider than the screen.

use unicode_width::UnicodeWidthStr;

use super::layout::{self, fit, fit_start};
use super::names::{file_name, fit_path, fit_symbol};
use crate::analysis::Amount;
use crate::analysis::annotation::{
    Annotation, InstructionListing, ListedInstruction, NoInstructions, SourceListing,
};
use crate::analysis::hotness::Hotness;
use crate::analysis::lines::SortOrder;
use crate::analysis::stack_sums::SelfAndTotal;
use crate::recording::symbols::source_file::Freshness;
use crate::support::terminal::{Style, printable};
use crate::support::units::plural;

/// A listing up to this length is shown whole.
const MAX_WHOLE_ROWS: usize = 60;
/// A longer one shows this many rows on either side of each hot one.
const CONTEXT_ROWS: usize = 3;
/// A function that is inlined in many places has this many of them shown.
const MAX_SYMBOLS: usize = 3;

/// A row is emphasised if it has at least one part in this many of the function's samples.
const HOT_PARTS: u64 = 10;

const MAX_CODE_WIDTH: usize = 160;
const TAB_WIDTH: usize = 8;
const INSTRUCTION_WIDTH: usize = 32;
const MAX_NAME_WIDTH: usize = 48;

/// Returns the sections. `max_hot_rows` is the number of rows that a long listing is shortened to, with their
/// neighbours. Without it, nothing is left out.
pub fn render(annotation: &Annotation<'_>, max_hot_rows: Option<usize>, style: Style) -> Vec<Vec<String>> {
    let format_share = Box::new(annotation.samples.profile.share_formatter());
    let renderer = Renderer { annotation, format_share, max_hot_rows, style };
    let mut sections = vec![renderer.render_heading()];
    sections.extend(annotation.sources.iter().map(|listing| renderer.render_source(listing)));
    match &annotation.instructions {
        Ok(listings) => {
            let (shown, rest) =
                listings.split_at(max_hot_rows.map_or(usize::MAX, |_| MAX_SYMBOLS).min(listings.len()));
            sections.extend(shown.iter().map(|listing| renderer.render_instructions(listing)));
            if !rest.is_empty() {
                let places = plural(rest.len(), "more place has", "more places have");
                sections.push(vec![
                    style.dim(&format!("{places} sampled code of the function; --all shows that.")),
                ]);
            }
        }
        Err(NoInstructions::NotWanted | NoInstructions::Python) => {}
        Err(why) => sections.push(layout::wrap("", &format!("There are no instructions: {why}."))),
    }
    sections
}

/// Renders the functions that a name can mean. Their names are whole, so that one can be copied.
pub fn render_candidates(candidates: &[Hotness<'_>], format_share: impl Fn(u64) -> String) -> Vec<String> {
    let mut rows = vec![layout::row(&["total", "module", "function"])];
    for Hotness { function, total, .. } in candidates {
        rows.push(vec![format_share(total.weight), function.module.clone(), function.name.clone()]);
    }
    layout::columns("><<", rows)
}

/// Returns a sentence about a source file that cannot be trusted or shown.
fn describe_source(listing: &SourceListing<'_>, is_python: bool) -> Option<String> {
    let source = match &listing.source {
        Ok(source) => source,
        Err(why) => return Some(format!("{} {why}", listing.file)),
    };
    let event = if is_python { "the job loaded it" } else { "the build" };
    let finding = match source.freshness {
        Freshness::OtherChecksum => format!("has changed since {event}: its checksum is not the compiler's"),
        _ if listing.has_changed => {
            format!("has changed since {event}: the function's lines are not where they were")
        }
        Freshness::ModifiedLater if is_python => "has been modified since the window began".into(),
        Freshness::ModifiedLater => format!("has been modified since {event}"),
        Freshness::SameChecksum | Freshness::NotModifiedLater => return None,
    };
    Some(format!(
        "{} {finding}. The shares belong to the line numbers, and may not belong to this text; --source-dir names a \
         directory with the original",
        source.path.display()
    ))
}

/// A line or an instruction.
struct Row {
    amounts: SelfAndTotal,
    /// Whether it may be shown. An instruction of a function that the annotated one is inlined into is not.
    is_own: bool,
}

struct Renderer<'a> {
    annotation: &'a Annotation<'a>,
    format_share: Box<dyn Fn(u64) -> String>,
    max_hot_rows: Option<usize>,
    style: Style,
}

impl Renderer<'_> {
    fn render_heading(&self) -> Vec<String> {
        let samples = self.annotation.samples;
        let function = samples.function;
        let place = if function.python().is_some() {
            String::new()
        } else {
            format!(" in {}", fit(&function.module, 40))
        };
        let mut lines = vec![self.style.bold(&fit_symbol(function.plain_name(), MAX_CODE_WIDTH)) + &place];
        let own_code =
            if function.python().is_some() { "the native code that it calls" } else { "inlined code" };
        let mut notes = vec![format!("{}; self includes {own_code}", self.describe(samples.amounts))];
        if samples.files.is_empty() {
            notes.push(match (function.python(), samples.module) {
                (Some(_), _) => {
                    "no sample has its line: its frames were not read from the interpreter".into()
                }
                (None, Some(_)) if !function.is_in_kernel() => {
                    "it has no line information; build with -g, or install the debug package".into()
                }
                _ => "it has no line information".into(),
            });
        }
        for (amounts, place) in [
            (samples.without_line, Some("on no known line").filter(|_| !samples.files.is_empty())),
            (samples.in_other_builds, Some("in other builds of the module, which are left out")),
            (self.annotation.in_unlisted_code, Some("in code whose instructions are not listed")),
        ] {
            if let Some(place) = place.filter(|_| amounts.total.samples > 0) {
                notes.push(format!("{} are {place}", self.describe(amounts)));
            }
        }
        lines.extend(notes.iter().flat_map(|note| layout::wrap("  ", note)));
        lines
    }

    fn describe(&self, SelfAndTotal { own, total }: SelfAndTotal) -> String {
        format!("{} self and {} total", (self.format_share)(own.weight), (self.format_share)(total.weight))
    }

    fn render_source(&self, listing: &SourceListing<'_>) -> Vec<String> {
        let source = listing.source.as_ref().ok();
        let path = source.map_or(listing.file.into(), |source| source.path.to_string_lossy());
        let mut lines = vec![format!("{} {}", self.style.bold("Source"), printable(&path))];
        if let Some(warning) = describe_source(listing, self.annotation.samples.function.python().is_some()) {
            lines.extend(
                layout::wrap("  ", &format!("{warning}.")).iter().map(|line| self.style.warning(line)),
            );
        }
        let numbers = &listing.numbers;
        let row_of =
            |number| Row { amounts: listing.sampled.get(number).copied().unwrap_or_default(), is_own: true };
        let width = numbers.last().map_or(0, |last| last.to_string().len()).max("line".len());
        let heading = format!("{:>width$}", "line");
        lines.extend(self.render_rows(
            &heading,
            &Vec::from_iter(numbers.iter().map(row_of)),
            "line",
            |index, _| {
                let text = source.and_then(|source| source.line(numbers[index])).unwrap_or_default();
                format!("{:>width$}  {}", numbers[index], fit_code(&text))
            },
        ));
        lines
    }

    fn render_instructions(&self, listing: &InstructionListing<'_>) -> Vec<String> {
        let mut title = self.style.bold("Instructions");
        if let Some(host) = listing.inlined_into {
            title += &format!(" inlined into {}", fit_symbol(host, MAX_NAME_WIDTH));
        }
        let instructions = &listing.instructions;
        let row_of = |listed: &ListedInstruction<'_>| Row { amounts: listed.amounts, is_own: listed.is_own };
        let places = Vec::from_iter(instructions.iter().map(|listed| self.place_of(listed)));
        let place_width = places.iter().map(|place| place.width()).fold("line".len(), usize::max);
        let last_address = instructions.last().map_or(0, |listed| listed.code.address);
        let address_width = format!("{last_address:x}").len().max("address".len());
        let heading = format!("{:>place_width$}  {:>address_width$}", "line", "address");
        let rows = Vec::from_iter(instructions.iter().map(row_of));
        let mut lines = vec![title];
        lines.extend(self.render_rows(&heading, &rows, "instruction", |index, follows_row| {
            let ListedInstruction { code, inlined, .. } = instructions[index];
            let mut text = printable(&code.text);
            if let Some(callee) = &code.callee {
                text += &format!(" <{}>", fit_symbol(callee, MAX_NAME_WIDTH));
            }
            let is_continued = follows_row && instructions[index - 1].inlined.first() == inlined.first();
            match inlined.first() {
                Some(_) if is_continued => text = format!("{text:INSTRUCTION_WIDTH$} ;  \""),
                Some(name) => {
                    text = format!("{text:INSTRUCTION_WIDTH$} ; {}", fit_symbol(name, MAX_NAME_WIDTH))
                }
                None => {}
            }
            let mark = if code.is_jump_target { '>' } else { ' ' };
            format!("{:>place_width$}  {:>address_width$x} {mark} {text}", places[index], code.address)
        }));
        lines
    }

    /// Returns an instruction's line, with its file if that is not the first one that is listed.
    fn place_of(&self, listed: &ListedInstruction<'_>) -> String {
        let Some(line) = listed.line else { return String::new() };
        if self.annotation.sources.first().is_some_and(|listing| listing.file == line.file) {
            line.number.to_string()
        } else {
            format!("{}:{}", fit_path(file_name(&line.file), 16), line.number)
        }
    }

    /// Renders the rows that are shown, and one line for each run of the others. `text_of` takes a row's index, and
    /// whether the row before it is shown.
    fn render_rows(
        &self,
        heading: &str,
        rows: &[Row],
        noun: &str,
        text_of: impl Fn(usize, bool) -> String,
    ) -> Vec<String> {
        let share = |amount: Amount| {
            if amount.samples == 0 { String::new() } else { (self.format_share)(amount.weight) }
        };
        let hot_weight = self.annotation.samples.amounts.total.weight / HOT_PARTS;
        let is_shown = choose_rows(rows, self.max_hot_rows);
        let mut lines = vec![self.style.dim(&format!("  {:>6}  {:>6}  {heading}", "self", "total"))];
        let mut start = 0;
        for run in is_shown.chunk_by(|one, other| one == other) {
            let indices = start..start + run.len();
            start = indices.end;
            if !run[0] {
                let left_out = &rows[indices];
                let is_at_edge = left_out.len() == start || start == rows.len();
                if !is_at_edge || left_out.iter().any(|row| row.is_own) {
                    lines.push(self.style.dim(&self.describe_gap(left_out, noun)));
                }
                continue;
            }
            for index in indices.clone() {
                let SelfAndTotal { own, total } = rows[index].amounts;
                let line = format!(
                    "  {:>6}  {:>6}  {}",
                    share(own),
                    share(total),
                    text_of(index, index > indices.start)
                );
                lines.push(if total.weight > hot_weight {
                    self.style.bold(line.trim_end())
                } else {
                    line.trim_end().into()
                });
            }
        }
        if rows.iter().zip(&is_shown).any(|(row, is_shown)| row.is_own && !is_shown) {
            lines.push(self.style.dim(&format!("  --all shows every {noun}.")));
        }
        lines
    }

    fn describe_gap(&self, rows: &[Row], noun: &str) -> String {
        let mut text = format!("{:18}… {}", "", plural(rows.len(), noun, &format!("{noun}s")));
        let sampled = rows.iter().filter(|row| row.amounts.total.samples > 0);
        // Totals cannot be added up, since a recursive call has several rows on one stack.
        if let Some(largest) = sampled.clone().map(|row| row.amounts.total.weight).max() {
            let own = sampled.map(|row| row.amounts.own.weight).fold(0, u64::saturating_add);
            let own = if own > 0 { format!("{} self and ", (self.format_share)(own)) } else { String::new() };
            text += &format!(", with {own}totals up to {}", (self.format_share)(largest));
        } else if !rows.iter().any(|row| row.is_own) {
            text += " of other functions";
        }
        text
    }
}

/// Returns for each row whether it is shown.
fn choose_rows(rows: &[Row], max_hot_rows: Option<usize>) -> Vec<bool> {
    let own = Vec::from_iter((0..rows.len()).filter(|index| rows[*index].is_own));
    let Some(max_hot_rows) = max_hot_rows.filter(|_| own.len() > MAX_WHOLE_ROWS) else {
        return rows.iter().map(|row| row.is_own).collect();
    };
    let mut is_shown = vec![false; rows.len()];
    // The rows with the largest totals may all be calls, so those with the largest self are shown too.
    for order in [SortOrder::Own, SortOrder::Total] {
        let amounts_at = |at: &usize| rows[own[*at]].amounts;
        let mut hottest = Vec::from_iter(
            (0..own.len()).filter(|at| amounts_at(at).total.samples > 0 && order.lists(amounts_at(at))),
        );
        hottest.sort_by_key(|at| order.key(&amounts_at(at)));
        for at in hottest.into_iter().take(max_hot_rows) {
            for index in &own[at.saturating_sub(CONTEXT_ROWS)..own.len().min(at + CONTEXT_ROWS + 1)] {
                is_shown[*index] = true;
            }
        }
    }
    // A single row takes no more room than the line that would stand for it.
    for index in own {
        is_shown[index] |= (index == 0 || is_shown[index - 1]) && is_shown.get(index + 1) != Some(&false);
    }
    is_shown
}

/// Expands the tabs of a source line, escapes it, and cuts it if it is as long as generated code can be.
fn fit_code(line: &str) -> String {
    let mut expanded = String::new();
    for character in line.chars().take(4 * MAX_CODE_WIDTH) {
        match character {
            '\t' => expanded += &" ".repeat(TAB_WIDTH - expanded.width() % TAB_WIDTH),
            _ => expanded.push(character),
        }
    }
    fit_start(&printable(&expanded), MAX_CODE_WIDTH)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_listing_keeps_the_hottest_rows_and_their_neighbours() {
        let row = |index: u64| {
            let samples = [(10, 5), (18, 4), (50, 3), (98, 9)]
                .iter()
                .find(|(at, _)| *at == index)
                .map_or(0, |hot| hot.1);
            let amount = Amount { samples, weight: samples };
            Row { amounts: SelfAndTotal { own: amount, total: amount }, is_own: true }
        };
        let rows = Vec::from_iter((0..100).map(row));
        let is_shown = choose_rows(&rows, Some(3));
        let shown = Vec::from_iter((0..100).filter(|index| is_shown[*index]));
        assert_eq!(shown, Vec::from_iter((7..=21).chain(95..100)));
        assert_eq!(choose_rows(&rows, None), [true; 100]);
        assert_eq!(choose_rows(&rows[..60], Some(1)), [true; 60]);
    }

    #[test]
    fn a_source_line_cannot_drive_the_terminal() {
        assert_eq!(fit_code("a\tb\x1b[2J\r"), "a       b\\u{1b}[2J\\r");
        assert_eq!(fit_code(&"x".repeat(1 << 20)).width(), MAX_CODE_WIDTH);
    }
}
