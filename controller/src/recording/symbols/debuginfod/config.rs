//! Reads the environment variables that elfutils' client reads.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use crate::support::console;

pub const TIMEOUT: &str = "DEBUGINFOD_TIMEOUT";
pub const MAX_TIME: &str = "DEBUGINFOD_MAXTIME";
pub const MAX_SIZE: &str = "DEBUGINFOD_MAXSIZE";

/// These defaults are tighter than elfutils', since some distributions set the servers for every user, and a
/// report should not wait long on a node that cannot reach them.
const DEFAULT_TIMEOUT_SECONDS: u64 = 10;
const DEFAULT_MAX_SECONDS: u64 = 60;
const DEFAULT_MAX_BYTES: u64 = 2 << 30;
/// The time that stands for no limit, which is a week.
const UNLIMITED_SECONDS: u64 = 7 * 24 * 3600;

pub struct Config {
    /// The URL of each server, with no slash at its end.
    pub servers: Vec<String>,
    /// How long a server may send nothing.
    pub timeout: Duration,
    /// How long all downloads of one command may take.
    pub max_time: Duration,
    pub max_bytes: u64,
    pub headers_file: Option<PathBuf>,
}

impl Config {
    /// Returns `None` if no server is set.
    pub fn from_environment() -> Option<Self> {
        let servers = parse_servers(&env::var("DEBUGINFOD_URLS").ok()?);
        let seconds = |name, default| Duration::from_secs(read_limit(name, default).min(UNLIMITED_SECONDS));
        (!servers.is_empty()).then(|| Self {
            servers,
            timeout: seconds(TIMEOUT, DEFAULT_TIMEOUT_SECONDS),
            max_time: seconds(MAX_TIME, DEFAULT_MAX_SECONDS),
            max_bytes: read_limit(MAX_SIZE, DEFAULT_MAX_BYTES),
            headers_file: path_in("DEBUGINFOD_HEADERS_FILE"),
        })
    }
}

/// Returns the path that a variable holds, unless it is empty.
pub fn path_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// Reads a limit, for which 0 or less means none.
fn read_limit(name: &str, default: u64) -> u64 {
    let text = env::var(name).unwrap_or_default();
    match text.trim().parse::<i64>() {
        Ok(limit @ 1..) => limit as u64,
        Ok(_) => u64::MAX,
        Err(_) if text.trim().is_empty() => default,
        Err(_) => {
            console::tell(&format!("{name} must be a whole number, not `{text}`; using {default}"));
            default
        }
    }
}

/// Splits the list of servers. A tag such as `ima:enforcing` says how elfutils checks the signatures of the
/// servers after it. Signatures are not checked here, so a server that must have them checked is left out.
fn parse_servers(list: &str) -> Vec<String> {
    let mut servers = Vec::new();
    let mut needs_signatures = false;
    for word in list.split_whitespace() {
        let server = word.trim_end_matches('/').to_string();
        if let Some(policy) = word.strip_prefix("ima:") {
            needs_signatures = policy == "enforcing";
        } else if needs_signatures {
            log::info!("{} is not asked, since its signatures would not be checked", without_login(word));
        } else if !servers.contains(&server) {
            servers.push(server);
        }
    }
    servers
}

/// Returns a server's URL without the user and the password that it may have, for a message.
pub fn without_login(url: &str) -> String {
    let (scheme, rest) = url.split_at(url.find("://").map_or(0, |at| at + 3));
    let authority = rest.split('/').next().unwrap_or_default();
    format!("{scheme}{}", &rest[authority.rfind('@').map_or(0, |at| at + 1)..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_whose_signatures_must_be_checked_is_left_out() {
        let list =
            " https://a.invalid/ ima:enforcing https://b.invalid ima:ignore c.invalid https://a.invalid";
        assert_eq!(parse_servers(list), ["https://a.invalid", "c.invalid"]);
    }

    #[test]
    fn a_message_has_no_password() {
        assert_eq!(without_login("https://me:secret@a.invalid/x@y"), "https://a.invalid/x@y");
        assert_eq!(without_login("me:secret@a.invalid"), "a.invalid");
    }
}
