// SHIM
pub use super::breakdown::{Breakdown as By, render as breakdown};
pub use super::calls::{render_lines as lines, render_neighbours as neighbours};
use crate::analysis::{Window, calls::Neighbours};

pub fn neighbours_json(window: &Window, around: &Neighbours) -> serde_json::Value {
    serde_json::json!(crate::output::json::NeighboursJson::of(&window.profile, around))
}
