//! The document that `report --json`, `stop --json` and `export --format json` print.

use serde::Serialize;

use super::functions::{NeighboursJson, StackJson};
use super::schema::SCHEMA;
use super::window::{ExtraField, WindowJson};
use crate::analysis::Window;
use crate::analysis::calls::Neighbours;

#[derive(Serialize)]
pub struct ReportJson<'a> {
    schema: u32,
    session: &'a str,
    windows: Vec<WindowJson<'a>>,
}

impl<'a> ReportJson<'a> {
    pub fn new(session: &'a str, windows: &'a [Window]) -> Self {
        Self { schema: SCHEMA, session, windows: windows.iter().map(WindowJson::of).collect() }
    }

    /// Returns the report with a `stacks` field in each window.
    pub fn with_stacks(session: &'a str, windows: &'a [Window]) -> Self {
        let mut report = Self::new(session, windows);
        for (json, window) in report.windows.iter_mut().zip(windows) {
            json.extra = Some(ExtraField::Stacks(StackJson::all(&window.profile)));
        }
        report
    }

    /// Adds the `function` field of `report -f` to each window. `windows` are those that the report was
    /// made of, and `neighbours` has an element for each of them.
    pub fn add_function_views(&mut self, windows: &'a [Window], neighbours: &[Option<Neighbours>]) {
        for ((json, window), neighbours) in self.windows.iter_mut().zip(windows).zip(neighbours) {
            let view = neighbours.as_ref().map(|neighbours| NeighboursJson::of(&window.profile, neighbours));
            json.extra = Some(ExtraField::Function(view));
        }
    }
}
