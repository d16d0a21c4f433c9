//! The text of all that `top` has on the screen, which the worker produces and the main thread draws.

#[derive(Default)]
pub struct Scene {
    pub sessions: Vec<SessionRow>,
    /// The index of the selected session.
    pub selected: usize,
    /// The latest window of the selected session.
    pub panel: Option<WindowPanel>,
    /// The diff of the last two windows, which is shown in place of the panel.
    pub diff: Option<String>,
    /// The result of the last action.
    pub message: String,
}

pub struct SessionRow {
    pub name: String,
    pub agents: String,
    pub busy_cpus: String,
    pub memory: String,
    pub state: String,
}

#[derive(Clone)]
pub struct WindowPanel {
    pub title: String,
    pub counters: Vec<CounterRow>,
    /// The hottest functions, the hottest first.
    pub functions: Vec<FunctionRow>,
}

#[derive(Clone)]
pub struct CounterRow {
    pub name: String,
    pub total: String,
    /// The latest rate in an open window, and the mean rate in a closed one.
    pub rate: String,
}

#[derive(Clone)]
pub struct FunctionRow {
    /// The length of the function's bar, from 0 to 1.
    pub bar_length: f64,
    pub self_share: String,
    pub total_share: String,
    pub name: String,
    pub module: String,
}
