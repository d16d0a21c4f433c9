//! Deciding from the suite's output in a guest whether the tests have passed there.

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum GuestError {
    #[error("the tests failed in the guest, with exit status {status}; their output is above")]
    Failed { status: i32 },
    #[error("a test was skipped in the guest: {0}")]
    Skipped(String),
    #[error("no test in the guest matches `{filter}`")]
    NoSuchTest { filter: String },
    #[error("the guest ended before its tests did. Its console ends with:\n{console}")]
    Crashed { console: String },
    #[error("gave up waiting for the guest. Its console ends with:\n{console}")]
    TimedOut { console: String },
}

/// What the suite has left in a guest.
pub struct Transcript {
    pub status: i32,
    pub lines: Vec<String>,
}

pub fn judge(transcript: &Transcript, filters: &[&str]) -> Result<(), GuestError> {
    if transcript.status != 0 {
        return Err(GuestError::Failed { status: transcript.status });
    }
    let mut tests = Vec::new();
    for line in &transcript.lines {
        if let Some((_, why)) = line.split_once("SKIPPED ") {
            return Err(GuestError::Skipped(why.into()));
        }
        if let Some((test, outcome)) = line.strip_prefix("test ").and_then(|line| line.split_once(" ..."))
            && !outcome.starts_with(" ignored")
        {
            tests.push(test);
        }
    }
    for filter in filters {
        if !tests.iter().any(|test| test.contains(filter)) {
            return Err(GuestError::NoSuchTest { filter: filter.to_string() });
        }
    }
    Ok(())
}
