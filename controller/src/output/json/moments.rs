//! The stretch to which a window has been cut, and the changes within it.

use serde::Serialize;

use super::by_name::ByName;
use crate::analysis::{Change, ShareShift, Window};

/// The times are from the start of the recorded window.
#[derive(Serialize)]
pub struct StretchJson {
    from_ns: u64,
    to_ns: u64,
    /// About how far the interpolation at the ends can have made each counter wrong.
    counter_margins: ByName<u64>,
}

impl StretchJson {
    pub fn of(window: &Window) -> Option<Self> {
        let stretch = window.stretch.as_ref()?;
        let measured = window.counters.iter().filter(|counter| counter.outcome.is_ok());
        let margins = measured
            .map(|counter| (counter.name.clone(), window.interpolation.margin(&counter.name).ceil() as u64));
        let counter_margins = margins.filter(|(_, margin)| *margin > 0).collect();
        Some(Self { from_ns: stretch.start, to_ns: stretch.end, counter_margins })
    }
}

#[derive(Serialize)]
pub struct ChangeJson<'a> {
    /// This is from the start of the recorded window, even in a stretch.
    at_ns: u64,
    cpus: Option<LevelsJson>,
    busy_in: Option<&'a str>,
    gained: Option<ShiftJson<'a>>,
    lost: Option<ShiftJson<'a>>,
}

#[derive(Serialize)]
struct LevelsJson {
    before: f64,
    after: f64,
}

#[derive(Serialize)]
struct ShiftJson<'a> {
    name: &'a str,
    module: &'a str,
    #[serde(flatten)]
    shares: LevelsJson,
}

impl<'a> ChangeJson<'a> {
    pub fn of(change: &'a Change) -> Self {
        let levels = |[before, after]: [f64; 2]| LevelsJson { before, after };
        let shift = |ShareShift { function, shares }: &'a ShareShift| ShiftJson {
            name: &function.name,
            module: &function.module,
            shares: levels(*shares),
        };
        Self {
            at_ns: change.at_ns,
            cpus: change.cpus.map(levels),
            busy_in: change.busy_in.as_ref().map(|function| &*function.name),
            gained: change.gained.as_ref().map(shift),
            lost: change.lost.as_ref().map(shift),
        }
    }
}

/// Returns the numbers of the windows that have been merged into this one.
pub fn merged_numbers(window: &Window) -> Vec<u32> {
    window.parts.iter().map(|part| part.number.0).collect()
}
