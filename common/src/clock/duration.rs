//! Parses the durations that users type.

use std::time::Duration;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a time above zero; write it like 250ms, 10s or 1m30s")]
pub struct DurationError(String);

/// Parses a duration above zero: `10s`, `0.5s`, `1m 30s`, or a bare number of seconds.
pub fn parse_duration(text: &str) -> Result<Duration, DurationError> {
    let text = text.trim();
    let duration = match text.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => {
            let leading_zero = if text.starts_with('.') { "0" } else { "" };
            // The text goes to lower case because humantime reads "M" as months, which nobody means here.
            humantime::parse_duration(&format!("{leading_zero}{}", text.to_ascii_lowercase())).ok()
        }
    };
    duration.filter(|duration| !duration.is_zero()).ok_or_else(|| DurationError(text.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_times_as_people_type_them() {
        for (text, ms) in [
            ("10s", 10_000),
            ("0.5s", 500),
            (".5s", 500),
            ("2", 2000),
            (" 250 MS ", 250),
            ("1m30s", 90_000),
            ("5M", 300_000),
        ] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(ms)), "{text}");
        }
        for text in ["", "0", "-1", "soon", "nan", "1e99"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
