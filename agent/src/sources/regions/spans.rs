//! The single calls of regions, for a time line. Pure.
//!
//! A thread can make a million a second, so only the longest of each interval are kept.

use std::collections::BTreeMap;

use perftap_common::recording::frame::{Span, Spans};

const MOST_IN_AN_INTERVAL: usize = 256;

#[derive(Default)]
pub struct Calls {
    /// By sheet, outermost first.
    open: BTreeMap<u32, Vec<Span>>,
    ended: Vec<Span>,
    had_open: bool,
    left_out: u64,
}

impl Calls {
    /// `at` has the lane and the time of a step into `region`, or out of all. Parents have lower numbers.
    pub fn step(&mut self, at: Span, region: Option<u32>, parents: &[Option<u32>]) {
        let open = self.open.entry(at.lane).or_default();
        let mut entered = Vec::new();
        let mut next = region;
        while open.last().map(|span| span.region) != next {
            match next.filter(|next| open.last().is_none_or(|span| span.region < *next)) {
                Some(region) => {
                    entered.push(Span { region, ..at });
                    next = parents[region as usize];
                }
                None => self.ended.extend(
                    open.pop()
                        .map(|span| Span { length_ns: at.start_ns.saturating_sub(span.start_ns), ..span }),
                ),
            }
        }
        open.extend(entered.into_iter().rev());
        if self.ended.len() >= 8 * MOST_IN_AN_INTERVAL {
            self.thin();
        }
    }

    /// For steps that were lost: when its calls have ended is not known.
    pub fn forget(&mut self, lane: u32) {
        self.left_out += self.open.remove(&lane).map_or(0, |open| open.len() as u64);
    }

    fn thin(&mut self) {
        if self.ended.len() > MOST_IN_AN_INTERVAL {
            self.ended
                .select_nth_unstable_by_key(MOST_IN_AN_INTERVAL, |span| std::cmp::Reverse(span.length_ns));
            self.left_out += self.ended.drain(MOST_IN_AN_INTERVAL..).len() as u64;
        }
    }

    /// `None` if there is nothing new to say.
    pub fn take(&mut self, now_ns: u64) -> Option<Spans> {
        self.thin();
        self.open.retain(|_, open| !open.is_empty());
        let so_far = |span: &Span| Span { length_ns: now_ns.saturating_sub(span.start_ns), ..*span };
        let open: Vec<Span> = self.open.values().flatten().take(MOST_IN_AN_INTERVAL).map(so_far).collect();
        let had_open = std::mem::replace(&mut self.had_open, !open.is_empty());
        let spans = Spans {
            ended: std::mem::take(&mut self.ended),
            open,
            left_out: std::mem::take(&mut self.left_out),
        };
        (had_open || spans != Spans::default()).then_some(spans)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_may_leave_and_enter_several_regions() {
        let parents = [None, Some(0), Some(1), Some(0)];
        let mut calls = Calls::default();
        for (start_ns, region) in [(10, Some(2)), (30, Some(3)), (35, Some(3)), (40, Some(0))] {
            calls.step(Span { start_ns, ..Span::default() }, region, &parents);
        }
        let spans = calls.take(100).unwrap();
        let plain = |spans: &[Span]| {
            spans.iter().map(|span| (span.region, span.start_ns, span.length_ns)).collect::<Vec<_>>()
        };
        assert_eq!(plain(&spans.ended), [(2, 10, 20), (1, 10, 20), (3, 30, 10)]);
        assert_eq!(plain(&spans.open), [(0, 10, 90)]);
    }
}
