//! Divides a window into equal steps of time. The page sums any run of steps, which is how it shows a stretch.

use std::ops::Range;

use serde::{Serialize, Serializer};

use crate::analysis::stack_sums::StackAmount;
use crate::analysis::{Timeline, Window};
use crate::recording::merge::TimedSample;

const MIN_STEP_NS: u64 = 1_000_000;

/// The steps of one window. The last can be shorter than the others.
#[derive(Clone, Copy, Serialize)]
pub struct Steps {
    pub count: u32,
    pub length_ns: u64,
    #[serde(skip)]
    duration_ns: u64,
    #[serde(skip)]
    start_unix_ns: u64,
}

impl Steps {
    /// Returns at most `max_count` steps of a round length, so that their edges make short options.
    pub fn of(window: &Window, max_count: u64) -> Self {
        let duration_ns = window.duration_ns.unwrap_or(0).max(1);
        // Merged windows have no times.
        let length_ns =
            if window.timelines.is_empty() { duration_ns } else { round_up(duration_ns.div_ceil(max_count)) };
        let count = duration_ns.div_ceil(length_ns) as u32;
        Self { count, length_ns, duration_ns, start_unix_ns: window.start_unix_ns.unwrap_or(0) }
    }

    /// Returns the time from the window's start to `after_ns` after the instant `unix_ns`.
    pub fn elapsed_ns(&self, unix_ns: u64, after_ns: u64) -> u64 {
        unix_ns.saturating_add(after_ns).saturating_sub(self.start_unix_ns)
    }

    pub fn elapsed_range_ns(&self, unix_ns: u64, after_ns: &Range<u64>) -> Range<u64> {
        self.elapsed_ns(unix_ns, after_ns.start)..self.elapsed_ns(unix_ns, after_ns.end)
    }

    /// Spreads an amount evenly over a time.
    pub fn spread(&self, amount: u64, time_ns: Range<u64>) -> ByStep {
        match ByStep::from_iter(self.overlaps(time_ns.clone())) {
            overlaps if overlaps.total() > 0 => overlaps.scaled_to(amount),
            _ => ByStep::from_iter([(self.at(time_ns.start), amount)]),
        }
    }

    pub fn at(&self, elapsed_ns: u64) -> u32 {
        (elapsed_ns / self.length_ns).min(u64::from(self.count) - 1) as u32
    }

    /// Returns the step in which a sample of that timeline fell.
    pub fn of_sample(&self, timeline: &Timeline, sample: &TimedSample) -> u32 {
        self.at(self.elapsed_ns(timeline.start_unix_ns, sample.after_ns))
    }

    pub fn range_ns(&self, step: u32) -> Range<u64> {
        let start = u64::from(step) * self.length_ns;
        start..start.saturating_add(self.length_ns).min(self.duration_ns)
    }

    /// Returns each step that a time overlaps, with the nanoseconds of the overlap.
    pub fn overlaps(&self, Range { start, end }: Range<u64>) -> impl Iterator<Item = (u32, u64)> {
        let overlap = move |step| {
            let range = self.range_ns(step);
            (step, range.end.min(end).saturating_sub(range.start.max(start)))
        };
        (self.at(start)..=self.at(end)).map(overlap).filter(|(_, overlap_ns)| *overlap_ns > 0)
    }
}

/// Returns the least time of 1, 2 or 5 times a power of ten that is at least as long.
fn round_up(time_ns: u64) -> u64 {
    let power = 10_u64.pow(time_ns.max(MIN_STEP_NS).ilog10());
    let mut lengths = [1, 2, 5, 10].into_iter().map(|factor| power.saturating_mul(factor));
    lengths.find(|length_ns| *length_ns >= time_ns).unwrap_or(time_ns)
}

/// An amount in each step. It holds the steps that have any, in order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ByStep(Vec<(u32, u64)>);

impl ByStep {
    /// Returns an amount whose time is not known. The page shows it only for the whole window.
    pub fn untimed(amount: u64) -> Self {
        Self::from_iter([(0, amount)])
    }

    pub fn add(&mut self, step: u32, amount: u64) {
        if amount == 0 {
            return;
        }
        // An amount with no gaps has each step at a known index, and most new steps come in the order of time.
        let index_without_gaps = step.wrapping_sub(self.0.first().map_or(0, |(first, _)| *first)) as usize;
        let position = match self.0.last() {
            _ if self.0.get(index_without_gaps).is_some_and(|(found, _)| *found == step) => {
                Ok(index_without_gaps)
            }
            Some((last, _)) if *last == step => Ok(self.0.len() - 1),
            Some((last, _)) if *last > step => self.0.binary_search_by_key(&step, |(step, _)| *step),
            _ => Err(self.0.len()),
        };
        match position {
            Ok(index) => self.0[index].1 = self.0[index].1.saturating_add(amount),
            Err(index) => self.0.insert(index, (step, amount)),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, u64)> {
        self.0.iter().copied()
    }

    pub fn total(&self) -> u64 {
        self.iter().map(|(_, amount)| amount).fold(0, u64::saturating_add)
    }

    pub fn peak(&self) -> u64 {
        self.iter().map(|(_, amount)| amount).max().unwrap_or(0)
    }

    /// Divides `total` between the steps in proportion to their amounts. The parts add up to exactly that.
    pub fn scaled_to(&self, total: u64) -> Self {
        let own_total = self.total();
        if own_total == total {
            return self.clone();
        } else if own_total == 0 {
            return Self::untimed(total);
        }
        let mut scaled = Self::default();
        let (mut seen, mut given) = (0_u64, 0);
        for (step, amount) in self.iter() {
            seen = seen.saturating_add(amount);
            let due = (u128::from(total) * u128::from(seen) / u128::from(own_total)) as u64;
            scaled.add(step, due - given);
            given = due;
        }
        scaled
    }
}

impl StackAmount for ByStep {
    fn add_all(&mut self, other: &Self) {
        if self.0.is_empty() {
            self.0.clone_from(&other.0);
        } else {
            self.extend(other.iter());
        }
    }

    fn weight(&self) -> u64 {
        self.total()
    }
}

impl FromIterator<(u32, u64)> for ByStep {
    fn from_iter<I: IntoIterator<Item = (u32, u64)>>(amounts: I) -> Self {
        let mut by_step = Self::default();
        by_step.extend(amounts);
        by_step
    }
}

impl Extend<(u32, u64)> for ByStep {
    fn extend<I: IntoIterator<Item = (u32, u64)>>(&mut self, amounts: I) {
        for (step, amount) in amounts {
            self.add(step, amount);
        }
    }
}

/// Most of a page's data has this form, and a browser parses a string much faster than an array. So this is
/// a string of pairs: the number of steps that are skipped, and an amount. `controller/page/steps.js` reads it.
impl Serialize for ByStep {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut text = String::with_capacity(2 * self.0.len());
        let mut next_step = 0;
        for (step, amount) in self.iter() {
            push_number(&mut text, u64::from(step - next_step), b'A');
            push_number(&mut text, amount, b'A');
            next_step = step + 1;
        }
        serializer.serialize_str(&text)
    }
}

/// Appends a number in base 26, with letters for digits. Its last digit counts from `zero`, and the others from `a`.
fn push_number(text: &mut String, number: u64, zero: u8) {
    if number >= 26 {
        push_number(text, number / 26, b'a');
    }
    text.push(char::from(zero + (number % 26) as u8));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_are_written_in_the_order_of_their_steps() {
        let by_step = ByStep::from_iter([(30, 1), (0, 2), (1, 26), (0, 1), (5, 0)]);
        assert_eq!(serde_json::json!(by_step), "ADAbAbCB");
    }

    #[test]
    fn scaling_loses_nothing_to_rounding() {
        let thirds = ByStep::from_iter([(0, 5), (1, 5), (7, 5)]);
        assert_eq!(thirds.scaled_to(100), ByStep::from_iter([(0, 33), (1, 33), (7, 34)]));
    }

    #[test]
    fn a_step_has_a_round_length() {
        assert_eq!([0, 2_000_001, 5_005_005].map(round_up), [1_000_000, 5_000_000, 10_000_000]);
    }
}
