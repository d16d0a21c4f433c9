//! Loads the windows that `report` and `export` select.

use anyhow::Result;

use crate::analysis::Window;
use crate::cli::flags::SelectionFlags;
use crate::load;
use crate::recording::read::ReadOptions;
use crate::recording::select::select_windows;

/// Loads the selected windows, with what `options` ask for.
pub fn load_selected(flags: &SelectionFlags, options: &ReadOptions) -> Result<Vec<Window>> {
    let directory = flags.find_directory()?;
    let numbers = select_windows(&directory, flags.window.as_deref())?;
    load::load_windows(&directory, &numbers, options)
}
