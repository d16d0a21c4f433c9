//! Loads the windows that the flags of `report`, `export` and `annotate` select.

use std::path::PathBuf;

use anyhow::Result;
use perftap_common::recording::WindowNumber;

use crate::analysis::Window;
use crate::cli::flags::SelectionFlags;
use crate::load;
use crate::recording::read::ReadOptions;
use crate::recording::select::select_in_period;

pub struct Selection {
    pub directory: PathBuf,
    pub numbers: Vec<WindowNumber>,
    pub is_merged: bool,
}

impl Selection {
    pub fn of(flags: &SelectionFlags) -> Result<Self> {
        let directory = flags.find_directory()?;
        let numbers = select_in_period(&directory, flags.window.as_deref(), flags.many.period())?.numbers;
        Ok(Self { directory, numbers, is_merged: flags.many.merge })
    }

    /// Loads the windows, with what `options` ask for.
    pub fn load(&self, options: &ReadOptions) -> Result<Vec<Window>> {
        if self.is_merged {
            return Ok(vec![load::load_merged(&self.directory, &self.numbers, options)?]);
        }
        load::load_windows(&self.directory, &self.numbers, options)
    }
}
