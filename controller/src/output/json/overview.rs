//! The trends over many windows, which the page and a merged window have.

use perftap_common::recording::WindowNumber;
use serde::Serialize;

use crate::analysis::trends::{Subject, Trend};
use crate::analysis::{Unit, Window};

/// It owns its data, so that the merged window can be freed before a page's windows are read.
#[derive(Serialize)]
pub struct OverviewJson {
    windows: Vec<PartJson>,
    trends: Vec<TrendJson>,
}

#[derive(Serialize)]
struct PartJson {
    window: WindowNumber,
    label: Option<String>,
    start_unix_ns: Option<u64>,
    duration_ns: Option<u64>,
    samples: Option<u64>,
    complete: bool,
}

#[derive(Serialize)]
struct TrendJson {
    name: String,
    kind: &'static str,
    unit: &'static str,
    is_rate: bool,
    /// Single precision halves the text, and is finer than any of these is measured.
    values: Vec<Option<f32>>,
    change: Option<StepJson>,
}

#[derive(Serialize)]
struct StepJson {
    window: WindowNumber,
    /// The first window that is back at the old level, if one is.
    back_at: Option<WindowNumber>,
    before: f64,
    after: f64,
}

impl OverviewJson {
    pub fn new(merged: &Window, trends: Vec<Trend<'_>>) -> Self {
        let windows = merged.parts.iter().map(|part| PartJson {
            window: part.number,
            label: part.label.clone(),
            start_unix_ns: part.start_unix_ns,
            duration_ns: part.duration_ns,
            samples: part.samples,
            complete: part.is_complete,
        });
        Self {
            windows: windows.collect(),
            trends: trends.into_iter().map(|trend| TrendJson::of(trend, merged)).collect(),
        }
    }

    pub fn window_count(&self) -> usize {
        self.windows.len()
    }
}

impl TrendJson {
    fn of(Trend { subject, values, step }: Trend<'_>, merged: &Window) -> Self {
        let (name, kind, unit, is_rate) = match subject {
            Subject::Counter { name, unit } => {
                (name.into(), "counter", unit.symbol(), unit != Unit::BytesHeld)
            }
            Subject::Metric { name } => (name, "metric", "", false),
            Subject::Function { function, .. } => (function.name.clone(), "function", "", false),
        };
        let change = step.map(|step| StepJson {
            window: merged.parts[step.index].number,
            back_at: step.back_at.map(|index| merged.parts[index].number),
            before: step.levels[0],
            after: step.levels[1],
        });
        let values = values.into_iter().map(|value| Some(value? as f32)).collect();
        Self { name, kind, unit, is_rate, values, change }
    }
}
