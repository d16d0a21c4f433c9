//! Reads the files of one window, and finds out whether each is still being written.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use perftap_common::process;
use perftap_common::recording::codec::{Flaw, HeaderError};
use perftap_common::recording::frame::Ending;
use perftap_common::recording::part::{Part, PartError};
use perftap_common::recording::{WindowNumber, directory};

/// An outside agent closes its window just after its job has ended, when a script already asks for it.
const CLOSING_PATIENCE: Duration = Duration::from_secs(2);

pub struct Recorded {
    pub number: WindowNumber,
    pub directory: PathBuf,
    /// In the order in which they began.
    pub parts: Vec<RecordedPart>,
    /// What is wrong with files, or parts of files, that cannot be read.
    pub damage: Vec<String>,
    /// Files whose writer never got as far as its first frame.
    pub stillborn: usize,
}

pub struct RecordedPart {
    pub part: Part,
    pub is_being_written: bool,
}

impl Recorded {
    pub fn read(output: &Path, number: WindowNumber) -> io::Result<Self> {
        let directory = directory::window_path(output, number);
        let mut recorded = Self { number, directory, parts: Vec::new(), damage: Vec::new(), stillborn: 0 };
        for path in directory::parts(output, number)? {
            let shown = path.display();
            match read_settled(&path)? {
                Ok(part) => {
                    recorded.damage.extend(match part.part.flaw {
                        Some(Flaw::Damaged { offset }) => Some(format!(
                            "{shown} is damaged at byte {offset}, so only what comes before is shown; restore it from a copy"
                        )),
                        Some(Flaw::Torn { .. }) | None => None,
                    });
                    recorded.parts.push(part);
                }
                Err(PartError::Header(HeaderError::Short)) => recorded.stillborn += 1,
                Err(error @ PartError::Header(HeaderError::Version(_))) => {
                    recorded.damage.push(format!("{shown} cannot be read: {error}"))
                }
                Err(error) => recorded
                    .damage
                    .push(format!("{shown} is damaged: {error}; restore it from a copy, or remove it")),
            }
        }
        recorded.parts.sort_by_key(|recorded| recorded.part.begin.start_unix_ns);
        Ok(recorded)
    }
}

fn read_settled(path: &Path) -> io::Result<Result<RecordedPart, PartError>> {
    let began = Instant::now();
    loop {
        let bytes = fs::read(path)?;
        let part = match Part::read(&bytes) {
            Ok(part) => part,
            Err(error) => return Ok(Err(error)),
        };
        if matches!(part.ending, Some(Ending::Stopped | Ending::JobEnded))
            || part.begin.host != process::host()
        {
            return Ok(Ok(RecordedPart { part, is_being_written: false }));
        }
        let is_being_written = part.begin.writer.is_running();
        // A writer that has gone may have finished the file just after we read it.
        let is_closing = if is_being_written {
            !part.begin.process.is_running()
        } else {
            fs::metadata(path)?.len() != bytes.len() as u64
        };
        if !is_closing || began.elapsed() > CLOSING_PATIENCE {
            return Ok(Ok(RecordedPart { part, is_being_written }));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}
