//! Reconstructs spans, which are single calls of regions, for a timeline view. This does no I/O.
//!
//! A thread can make a million calls a second, so only the longest in each recording frame are kept.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use perftap_common::recording::frame::{Span, Spans};

const MAX_SPANS_PER_FRAME: usize = 256;

/// Ended spans are pruned in batches of this size, which makes the cost of each one constant.
const MAX_UNPRUNED_SPANS: usize = 8 * MAX_SPANS_PER_FRAME;

#[derive(Default)]
pub struct SpanBuilder {
    /// The open spans of each region stack, outermost first.
    open: BTreeMap<u32, Vec<Span>>,
    ended: Vec<Span>,
    /// Whether the last frame had open spans, which the next one must then replace.
    had_open: bool,
    left_out: u64,
}

impl SpanBuilder {
    /// Moves a stack into `region`, or out of all regions. `template` has the stack, and the time of the
    /// move as its start. `parents` is indexed by region, and a parent has a lower number than its children.
    pub fn move_to(&mut self, template: Span, region: Option<u32>, parents: &[Option<u32>]) {
        let open = self.open.entry(template.stack_id).or_default();
        let mut entered = Vec::new();
        // This climbs from the old region and from the new one, until they meet at a common ancestor.
        let mut target = region;
        while open.last().map(|span| span.region) != target {
            if let Some(region) = target
                && open.last().is_none_or(|span| span.region < region)
            {
                entered.push(Span { region, ..template });
                target = parents[region as usize];
            } else if let Some(span) = open.pop() {
                self.ended.push(ending_at(span, template.start_ns));
            }
        }
        open.extend(entered.into_iter().rev());
        if self.ended.len() >= MAX_UNPRUNED_SPANS {
            self.keep_longest();
        }
    }

    /// Drops the open spans of a stack that has lost transitions, since their ends are not known.
    pub fn abandon_open(&mut self, stack: u32) {
        if let Some(open) = self.open.remove(&stack) {
            self.left_out += open.len() as u64;
        }
    }

    fn keep_longest(&mut self) {
        if self.ended.len() > MAX_SPANS_PER_FRAME {
            self.ended.select_nth_unstable_by_key(MAX_SPANS_PER_FRAME, |span| Reverse(span.length_ns));
            self.left_out += self.ended.drain(MAX_SPANS_PER_FRAME..).len() as u64;
        }
    }

    /// Returns the spans that have ended since the last call and those that are open, or `None` if there
    /// is nothing new.
    pub fn take(&mut self, now_ns: u64) -> Option<Spans> {
        self.keep_longest();
        self.open.retain(|_, open| !open.is_empty());
        let open = self.open.values().flatten().take(MAX_SPANS_PER_FRAME);
        let open: Vec<Span> = open.map(|span| ending_at(*span, now_ns)).collect();
        let had_open = std::mem::replace(&mut self.had_open, !open.is_empty());
        let spans = Spans {
            ended: std::mem::take(&mut self.ended),
            open,
            left_out: std::mem::take(&mut self.left_out),
        };
        (had_open || spans != Spans::default()).then_some(spans)
    }
}

fn ending_at(span: Span, end_ns: u64) -> Span {
    Span { length_ns: end_ns.saturating_sub(span.start_ns), ..span }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_move_may_leave_and_enter_several_regions() {
        let parents = [None, Some(0), Some(1), Some(0)];
        let mut builder = SpanBuilder::default();
        for (start_ns, region) in [(10, Some(2)), (30, Some(3)), (35, Some(3)), (40, Some(0))] {
            builder.move_to(Span { start_ns, ..Span::default() }, region, &parents);
        }
        let spans = builder.take(100).unwrap();
        let plain = |spans: &[Span]| {
            spans.iter().map(|span| (span.region, span.start_ns, span.length_ns)).collect::<Vec<_>>()
        };
        assert_eq!(plain(&spans.ended), [(2, 10, 20), (1, 10, 20), (3, 30, 10)]);
        assert_eq!(plain(&spans.open), [(0, 10, 90)]);
    }
}
