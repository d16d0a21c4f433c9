//! Reads and writes names files, which keep the symbols that have been looked up beside a window's files.
//!
//! Each host writes its own, as `HOST.names`. It has the recording's container format, with one recording
//! frame for each module. With those files a window can be read where its binaries are absent.

use std::io;
use std::path::Path;

use perftap_common::process;
use perftap_common::recording::codec::{self, Frames};
use perftap_common::recording::directory::host_prefix;

use super::types::{ModuleSymbols, WindowSymbols};
use crate::recording::container;
use crate::recording::merge::ModuleKey;
use crate::support::files;

const EXTENSION: &str = "names";

/// The kind of the recording frame that holds a [`ModuleKey`] and its [`ModuleSymbols`].
const MODULE_FRAME: u8 = 1;

/// Reads the names files of all hosts.
pub fn read_all(window_directory: &Path) -> WindowSymbols {
    let mut symbols = WindowSymbols::default();
    let paths = std::fs::read_dir(window_directory).into_iter().flatten().flatten().map(|entry| entry.path());
    for path in paths.filter(|path| path.extension().is_some_and(|extension| extension == EXTENSION)) {
        match container::read(&path) {
            Ok(file) => parse_into(&mut symbols, &file.bytes),
            Err(error) if files::is_removed(&path, &error) => {}
            Err(error) => symbols.warnings.push(container::describe_unreadable(&path, &error)),
        }
    }
    symbols
}

/// Adds the contents of a names file to `symbols`. Damaged parts are skipped, and are then looked up again.
pub fn parse_into(symbols: &mut WindowSymbols, file: &[u8]) {
    let Ok(frames) = Frames::of(file) else { return };
    for frame in frames.flatten().filter(|frame| frame.kind == MODULE_FRAME) {
        if let Ok((module, addresses)) = frame.decode::<(ModuleKey, ModuleSymbols)>() {
            symbols.modules.entry(module).or_default().extend(addresses);
        }
    }
}

/// Replaces this host's names file.
pub fn write(window_directory: &Path, symbols: &WindowSymbols) -> io::Result<()> {
    let mut bytes = codec::header();
    for module in &symbols.modules {
        codec::append(&mut bytes, MODULE_FRAME, &module);
    }
    let name = format!("{}.{EXTENSION}", host_prefix(&process::host()));
    files::replace(&window_directory.join(name), &bytes, files::PRIVATE)
}
