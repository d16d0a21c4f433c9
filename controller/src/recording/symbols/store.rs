//! The names that are kept beside a window's files, as `HOST.names`.

use std::io;
use std::path::Path;

use perftap_common::process;
use perftap_common::recording::codec::{self, Frames};
use perftap_common::recording::directory::host_prefix;

use super::{Key, Names, Places};
use crate::recording::read::{is_removed, unreadable};
use crate::support::files;

const EXTENSION: &str = "names";
const MODULE_FRAME: u8 = 1;

/// Takes what is sound from every host's file; the rest is looked up again.
pub fn read(directory: &Path) -> Names {
    let mut names = Names::default();
    let paths = std::fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    for path in paths.filter(|path| path.extension().is_some_and(|extension| extension == EXTENSION)) {
        let bytes = match files::read_framed(&path) {
            Ok(file) => file.bytes,
            Err(error) => {
                if !is_removed(&path, &error) {
                    names.warnings.push(unreadable(&path, &error));
                }
                continue;
            }
        };
        let frames =
            Frames::of(&bytes).into_iter().flatten().flatten().filter(|frame| frame.kind == MODULE_FRAME);
        for (key, places) in frames.filter_map(|frame| frame.decode::<(Key, Places)>().ok()) {
            names.modules.entry(key).or_default().extend(places);
        }
    }
    names
}

pub fn write(directory: &Path, names: &Names) -> io::Result<()> {
    let mut bytes = codec::header();
    names.modules.iter().for_each(|module| codec::append(&mut bytes, MODULE_FRAME, &module));
    let name = format!("{}.{EXTENSION}", host_prefix(&process::host()));
    files::replace(&directory.join(name), &bytes, files::PRIVATE)
}
