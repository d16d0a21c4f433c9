//! Gives each window a number that no other has had, whichever runs and nodes share the directory.
//!
//! A number is reserved by creating its window's directory, and is higher than any that exists. If a
//! window is cancelled after agents may have written to it, an empty `.cancelled-N` file keeps its
//! number used. A *claim* is an empty file in a window's directory, which says that one node has
//! reserved the number for one command.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::WindowNumber;
use super::directory::{self, WINDOW_PREFIX, window_path};
use crate::{private, process};

const CANCELLED_PREFIX: &str = ".cancelled-";
const CLAIM_SUFFIX: &str = ".claim";

/// How long a node may take between creating a window's directory and claiming it. The caller holds the
/// board's lock meanwhile, so this must be less than the second for which others wait for that lock.
const CLAIM_TIMEOUT: Duration = Duration::from_millis(700);

/// A number that the nodes of a job have agreed on. They may or may not share their directory.
#[derive(Clone, Copy, Debug)]
pub struct AgreedNumber {
    pub window: WindowNumber,
    /// An id that is the same on all nodes for one command, or `None` if the job has already armed a
    /// window of this number.
    pub command_id: Option<u64>,
}

/// Returns the highest number that has been used in `output`.
pub fn highest(output: &Path) -> io::Result<Option<WindowNumber>> {
    let number = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let digits = name.strip_prefix(WINDOW_PREFIX).or(name.strip_prefix(CANCELLED_PREFIX))?;
        digits.parse().ok().map(WindowNumber)
    };
    Ok(fs::read_dir(output)?.flatten().filter_map(number).max())
}

/// Reserves the next number. It is also above the session's `last`, whose directory may have been removed.
pub fn reserve(output: &Path, last: Option<WindowNumber>) -> io::Result<WindowNumber> {
    private::create_directories(output)?;
    let mut window = next_number(highest(output)?.max(last))?;
    while !try_reserve(output, window)? {
        window = next_number(Some(window))?;
    }
    Ok(window)
}

/// Reserves the agreed number, or a later one if another window has taken that meanwhile. Each node puts
/// a claim in the window's directory, by which the other nodes recognise it as the same window.
pub fn reserve_agreed(
    output: &Path,
    agreed: AgreedNumber,
    last: Option<WindowNumber>,
) -> io::Result<WindowNumber> {
    let Some(command_id) = agreed.command_id else {
        return private::create_directories(&window_path(output, agreed.window)).map(|()| agreed.window);
    };
    private::create_directories(output)?;
    let claim_ending = format!(".{command_id:x}-{}{CLAIM_SUFFIX}", agreed.window);
    let (lowest, began) = (agreed.window.max(next_number(last)?), Instant::now());
    let window = 'search: loop {
        // This is read before the listing, so that a directory which appears later makes `try_reserve` fail.
        let next = lowest.max(next_number(highest(output)?)?);
        let mut may_be_claimed_soon = false;
        for window in directory::windows(output)?.into_iter().filter(|window| *window >= lowest) {
            let names = file_names(&window_path(output, window));
            if names.iter().any(|name| name.ends_with(&claim_ending)) {
                break 'search window;
            }
            may_be_claimed_soon = names.is_empty();
        }
        if may_be_claimed_soon && began.elapsed() < CLAIM_TIMEOUT {
            std::thread::sleep(Duration::from_millis(2));
        } else if try_reserve(output, next)? {
            break next;
        }
    };
    let claim = window_path(output, window).join(directory::host_prefix(&process::host()) + &claim_ending);
    private::options().create(true).truncate(false).open(claim)?;
    Ok(window)
}

/// Frees a number that no agent of this node has written under, or ever will.
pub fn release(output: &Path, window: WindowNumber) {
    let (path, host) = (window_path(output, window), directory::host_prefix(&process::host()));
    for name in file_names(&path) {
        let claimant = name.strip_suffix(CLAIM_SUFFIX).and_then(|name| name.rsplit_once('.'));
        if claimant.is_some_and(|(claimant, _)| claimant == host) {
            let _ = fs::remove_file(path.join(&name));
        }
    }
    // This fails while another node has a claim there, and then the last node does it.
    let _ = fs::remove_dir(path);
}

/// Keeps a number used forever, and removes its directory unless some window file is in it.
pub fn cancel(output: &Path, window: WindowNumber) {
    // If the `.cancelled-N` file cannot be created, the empty directory stays and keeps the number used.
    if private::options().create(true).truncate(false).open(cancelled_path(output, window)).is_err() {
        return;
    }
    for name in file_names(output) {
        let number = name.strip_prefix(CANCELLED_PREFIX).and_then(|digits| digits.parse::<u32>().ok());
        if number.is_some_and(|number| number < window.0) {
            let _ = fs::remove_file(output.join(name));
        }
    }
    if directory::files_of_host(output, window, &process::host()).is_empty() {
        release(output, window);
    }
}

fn next_number(window: Option<WindowNumber>) -> io::Result<WindowNumber> {
    let next = window.map_or(0, |window| window.0).checked_add(1);
    next.map(WindowNumber).ok_or_else(|| io::Error::other("no window numbers are left"))
}

/// Creates the window's directory. Returns false if the number has been used already.
fn try_reserve(output: &Path, window: WindowNumber) -> io::Result<bool> {
    let path = window_path(output, window);
    match DirBuilder::new().mode(0o700).create(&path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(false),
        outcome => outcome?,
    }
    // Another run may have taken and cancelled it since the directory was listed.
    let was_cancelled = cancelled_path(output, window).exists();
    if was_cancelled {
        let _ = fs::remove_dir(path);
    }
    Ok(!was_cancelled)
}

fn cancelled_path(output: &Path, window: WindowNumber) -> PathBuf {
    output.join(format!("{CANCELLED_PREFIX}{window}"))
}

fn file_names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_continues_above_every_other_runs_numbers() {
        let output = tempfile::tempdir().unwrap();
        fs::create_dir(window_path(output.path(), WindowNumber(7))).unwrap();
        assert_eq!(reserve(output.path(), None).unwrap(), WindowNumber(8));
        assert_eq!(reserve(output.path(), Some(WindowNumber(2))).unwrap(), WindowNumber(9));
        assert_eq!(reserve(output.path(), Some(WindowNumber(20))).unwrap(), WindowNumber(21));
    }

    #[test]
    fn a_released_number_is_free_and_a_cancelled_one_is_not() {
        let output = tempfile::tempdir().unwrap();
        let next = || reserve(output.path(), None).unwrap();
        release(output.path(), next());
        for number in 1..=3 {
            assert_eq!(next(), WindowNumber(number));
            cancel(output.path(), WindowNumber(number));
        }
        assert_eq!(file_names(output.path()), [".cancelled-3"]);
    }

    #[test]
    fn nodes_find_each_others_window_and_pass_over_another_commands() {
        let output = tempfile::tempdir().unwrap();
        let take = |command_id| {
            let agreed = AgreedNumber { window: WindowNumber(4), command_id: Some(command_id) };
            reserve_agreed(output.path(), agreed, None).unwrap().0
        };
        assert_eq!([1, 2, 2, 1].map(take), [4, 5, 5, 4]);
    }
}
