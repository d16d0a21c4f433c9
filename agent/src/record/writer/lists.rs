//! Keeps each window's list of the module copies that it uses, and removes the copies that are in no list.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use perftap_common::private;
use perftap_common::recording::{WindowNumber, copies, directory};

use super::copy_writer::{self, LOCK_EXTENSION, TEMPORARY_EXTENSION};

/// The most of a list that is read. It is room for more than 20,000 build ids.
const MAX_LIST_BYTES: u64 = 1 << 20;

fn read(list: &File) -> io::Result<String> {
    io::read_to_string(list.take(MAX_LIST_BYTES))
}

/// Appends the names that the list at `path` lacks. The ranks of one host mostly have the same modules.
pub fn add<'a>(path: &Path, names: impl Iterator<Item = &'a str>) -> io::Result<()> {
    let mut list = private::options().append(true).create(true).open(path)?;
    let old = read(&list)?;
    let mut listed: HashSet<&str> = old.lines().collect();
    let new: String = names.filter(|name| listed.insert(name)).flat_map(|name| [name, "\n"]).collect();
    list.write_all(new.as_bytes())
}

/// A pass that reads the lists of a recording's windows, one window at a time, and then removes the copies
/// that none of them uses.
pub struct Pruning {
    output: PathBuf,
    /// The copies that were in none of the lists read so far.
    unused: BTreeSet<String>,
    /// The windows that are still to be read. The next one is at the end.
    windows: Vec<WindowNumber>,
}

impl Pruning {
    /// How many of the latest windows are read again at the end, as they may be open or new.
    const LATEST_WINDOWS: usize = 4;

    /// Lists the copies and the windows. It also removes the locks and temporary files of killed agents.
    pub fn begin(output: &Path) -> io::Result<Self> {
        let mut unused = BTreeSet::new();
        for entry in fs::read_dir(copies::directory(output))? {
            let path = entry?.path();
            match path.extension().and_then(|extension| extension.to_str()) {
                Some(copies::EXTENSION) => {
                    unused.extend(path.file_name().and_then(|name| name.to_str()).map(String::from))
                }
                Some(LOCK_EXTENSION | TEMPORARY_EXTENSION) if copy_writer::is_abandoned(&path) => {
                    let _ = fs::remove_file(path);
                }
                _ => {}
            }
        }
        Ok(Self { output: output.into(), unused, windows: directory::windows(output)? })
    }

    /// Takes one step, and returns whether the pass has finished. After an error no copy has been removed.
    pub fn advance(&mut self) -> io::Result<bool> {
        if self.unused.is_empty() {
            return Ok(true);
        }
        if let Some(window) = self.windows.pop() {
            self.read_window(window)?;
            return Ok(false);
        }
        for window in directory::windows(&self.output)?.into_iter().rev().take(Self::LATEST_WINDOWS) {
            self.read_window(window)?;
        }
        for name in &self.unused {
            let _ = fs::remove_file(copies::directory(&self.output).join(name));
        }
        Ok(true)
    }

    fn read_window(&mut self, window: WindowNumber) -> io::Result<()> {
        match self.read_lists(&directory::window_path(&self.output, window)) {
            // `--keep` has removed the window meanwhile, or it is a plain file with a window's name.
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn read_lists(&mut self, window: &Path) -> io::Result<()> {
        for entry in fs::read_dir(window)? {
            let entry = entry?;
            let path = entry.path();
            if path.extension().is_some_and(|found| found == copies::LIST_EXTENSION)
                && entry.file_type()?.is_file()
            {
                for name in read(&private::options().write(false).open(path)?)?.lines() {
                    self.unused.remove(name);
                }
            }
        }
        Ok(())
    }
}
