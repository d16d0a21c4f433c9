//! The findings of `perftap doctor`, from which its text and its JSON are made.

/// The result of trying one thing that a session may need.
pub struct Check {
    pub name: &'static str,
    pub works: bool,
    /// What works, or else what does not work and which change would mend it.
    pub detail: String,
}
