//! Each agent's counters over time.

use perftap_common::recording::frame::Unit;
use perftap_common::recording::part::Part;

use super::model::Series;

/// Agents read at different moments, so their series are kept apart and not resampled.
pub fn of(part: &Part, window_start_unix_ns: u64) -> Series {
    let begin = &part.begin;
    let offset_ns = begin.start_unix_ns.saturating_sub(window_start_unix_ns);
    let was_read = |place: usize| part.readings.keys().any(|(_, counter)| *counter as usize == place);
    let measured = begin
        .counters
        .iter()
        .enumerate()
        .filter(|(place, counter)| counter.source.is_ok() && was_read(*place));
    let counters = measured.map(|(place, counter)| {
        let mut so_far = 0;
        let amounts = part.series.iter().map(|(_, totals)| match counter.unit {
            Unit::BytesHeld => totals[place],
            // An estimate can fall from one reading to the next.
            _ => {
                let amount = totals[place].saturating_sub(so_far);
                so_far += amount;
                amount
            }
        });
        (counter.name.clone(), amounts.collect())
    });
    Series {
        host: begin.host.clone(),
        pid: begin.process.pid,
        start_ns: offset_ns,
        end_ns: part.series.iter().map(|(elapsed_ns, _)| offset_ns.saturating_add(*elapsed_ns)).collect(),
        counters: counters.collect(),
    }
}
