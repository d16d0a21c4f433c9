//! A recording, read into plain records.

use std::path::Path;

use super::error::{Error, classify};
use crate::load;
use crate::output::records::Window;
use crate::recording::select::select_windows;

/// The windows in a directory.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Recording {
    /// The windows in order. One that is damaged or still open has what can be read, and is not `complete`.
    pub windows: Vec<Window>,
}

impl Recording {
    /// Reads every window in `directory`.
    pub fn open(directory: impl AsRef<Path>) -> Result<Self, Error> {
        classify(|| {
            let numbers = select_windows(directory.as_ref(), None)?;
            let windows = load::load_windows(directory.as_ref(), &numbers, &Default::default())?;
            Ok(Self { windows: windows.iter().map(Window::of).collect() })
        })
    }
}
