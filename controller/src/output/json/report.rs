//! The document that `report --json`, `stop --json` and `export --format json` print.

use serde::Serialize;

use super::functions::{CallersAndCalleesJson, StackJson};
use super::schema::SCHEMA;
use super::window::{ExtraField, WindowJson};
use crate::analysis::Window;
use crate::analysis::calls::CallersAndCallees;

#[derive(Serialize)]
pub struct ReportJson<'a> {
    schema: u32,
    session: &'a str,
    /// The directory of the recording. Only the verbs that command a session print it.
    #[serde(skip_serializing_if = "Option::is_none")]
    output: Option<&'a str>,
    windows: Vec<WindowJson<'a>>,
}

impl<'a> ReportJson<'a> {
    pub fn new(session: &'a str, windows: &'a [Window]) -> Self {
        Self { schema: SCHEMA, session, output: None, windows: windows.iter().map(WindowJson::of).collect() }
    }

    pub fn with_output(self, output: Option<&'a str>) -> Self {
        Self { output, ..self }
    }

    /// Returns the report with a `stacks` field in each window.
    pub fn with_stacks(session: &'a str, windows: &'a [Window]) -> Self {
        let mut report = Self::new(session, windows);
        for (json, window) in report.windows.iter_mut().zip(windows) {
            json.extra = Some(ExtraField::Stacks(StackJson::all(&window.profile)));
        }
        report
    }

    /// Adds the `function` field of `report -f` to each window. `function_calls` has an element for each.
    pub fn add_function_views(&mut self, function_calls: &[Option<CallersAndCallees<'a>>]) {
        for (json, function_calls) in self.windows.iter_mut().zip(function_calls) {
            let view = function_calls.as_ref().map(CallersAndCalleesJson::of);
            json.extra = Some(ExtraField::Function(view));
        }
    }
}
