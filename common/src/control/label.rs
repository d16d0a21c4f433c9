//! Checks a label, which is the name that a user gives to a window.

const MAX_LABEL_BYTES: usize = 200;

/// The reason why a text cannot be a label.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LabelError {
    #[error("a label cannot be empty; give one, or leave it out")]
    Empty,
    #[error("a label has at most {MAX_LABEL_BYTES} bytes; shorten it")]
    TooLong,
}

/// Returns the label without the white space around it.
pub fn validate_label(text: &str) -> Result<String, LabelError> {
    match text.trim() {
        "" => Err(LabelError::Empty),
        label if label.len() > MAX_LABEL_BYTES => Err(LabelError::TooLong),
        label => Ok(label.into()),
    }
}
