//! Downloads one file, by running `curl`.
//!
//! elfutils uses curl too, so a site's certificates and proxies work as they do for gdb, and TLS gets the
//! system's updates.

use std::fs::File;
use std::io::{self, Read, Write};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use indicatif::ProgressBar;

use super::config::{Config, MAX_SIZE, MAX_TIME, TIMEOUT};

/// Some of curl's exit statuses.
const HTTP_ERROR: i32 = 22;
const TIMED_OUT: i32 = 28;
const NO_SUCH_LOCAL_FILE: i32 = 37;

/// Why a server has given no file. Each message follows the server's name.
#[derive(Debug, thiserror::Error)]
pub enum TransferError {
    #[error("it does not have the file")]
    NotFound,
    #[error("it took too long; {TIMEOUT} and {MAX_TIME} set the limits, in seconds")]
    TimedOut,
    /// The server had begun to send the file.
    #[error("{}", Self::TimedOut)]
    TooSlow,
    #[error("it sent more than {0} bytes; {MAX_SIZE} sets the limit")]
    TooLarge(u64),
    #[error("what it sent is not an ELF file with the build id that was asked for")]
    WrongFile,
    #[error("cannot run curl: {0}; install it, or unset DEBUGINFOD_URLS")]
    NoCurl(io::Error),
    #[error("cannot write to the cache: {0}; set DEBUGINFOD_CACHE_PATH to another directory")]
    Cache(#[from] io::Error),
    #[error("{0}")]
    Failed(String),
}

/// Writes the ELF file at `url` to `file`.
pub fn download(
    url: &str,
    config: &Config,
    time_left: Duration,
    file: &File,
    progress: &ProgressBar,
) -> Result<(), TransferError> {
    let mut curl = start_curl(url, config, time_left).map_err(TransferError::NoCurl)?;
    let copied = match curl.stdout.as_mut() {
        Some(body) => copy_body(progress.wrap_read(body), file, config.max_bytes),
        None => Ok(()),
    };
    if copied.is_err() {
        // This fails only if curl has ended already.
        let _ = curl.kill();
    }
    let ended = curl.wait_with_output().map_err(TransferError::NoCurl)?;
    copied?;
    let message = String::from_utf8_lossy(&ended.stderr);
    match ended.status.code() {
        Some(0) => Ok(()),
        Some(HTTP_ERROR) if message.contains("error: 404") => Err(TransferError::NotFound),
        Some(NO_SUCH_LOCAL_FILE) => Err(TransferError::NotFound),
        Some(TIMED_OUT) if file.metadata()?.len() > 0 => Err(TransferError::TooSlow),
        Some(TIMED_OUT) => Err(TransferError::TimedOut),
        _ => Err(TransferError::Failed(message.lines().next().unwrap_or("curl was ended").into())),
    }
}

fn start_curl(url: &str, config: &Config, time_left: Duration) -> io::Result<Child> {
    let timeout = config.timeout.as_secs().to_string();
    let mut command = Command::new("curl");
    // The first option keeps the user's `.curlrc` from changing the output.
    command.args(["--disable", "--silent", "--show-error", "--fail", "--globoff"]);
    command.args(["--proto", "=http,https,file", "--location", "--max-redirs", "5"]);
    command.args(["--proto-redir", if url.starts_with("https:") { "=https" } else { "=http,https" }]);
    command.args(["--user-agent", concat!("perftap/", env!("CARGO_PKG_VERSION"))]);
    command.args(["--connect-timeout", &timeout, "--speed-time", &timeout, "--speed-limit", "1024"]);
    // To curl, a time of 0 is no limit.
    command.args(["--max-time", &time_left.as_secs().saturating_add(1).to_string()]);
    if let Some(path) = &config.headers_file {
        command.arg("--header").arg(format!("@{}", path.display()));
    }
    // The URL may have a password, and every user can see a process's arguments.
    command.args(["--config", "-"]);
    let mut curl = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    if let Some(mut input) = curl.stdin.take() {
        // If curl has ended without reading this, its status says why.
        let _ = writeln!(input, "url = \"{}\"", url.replace('\\', "\\\\").replace('"', "\\\""));
    }
    Ok(curl)
}

/// Copies a response, and gives up as soon as it is too long or is seen not to be an ELF file.
fn copy_body(body: impl Read, mut file: &File, max_bytes: u64) -> Result<(), TransferError> {
    let mut body = body.take(max_bytes.saturating_add(1));
    let mut magic = Vec::new();
    body.by_ref().take(4).read_to_end(&mut magic)?;
    if !b"\x7fELF".starts_with(&magic) {
        return Err(TransferError::WrongFile);
    }
    let length = io::copy(&mut magic.chain(body), &mut file)?;
    if length > max_bytes { Err(TransferError::TooLarge(max_bytes)) } else { Ok(()) }
}
