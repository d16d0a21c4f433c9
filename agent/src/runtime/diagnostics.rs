//! Writes the agent's log to the file that `PERFTAP_LOG` names.
//!
//! The logger is private to the control thread. That thread has a descriptor table of its own, so the
//! job's logger would write to descriptor numbers that mean other files there.

use std::cell::RefCell;
use std::fmt;
use std::io::Write;
use std::path::Path;

use log::{Level, LevelFilter, Log};
use perftap_common::{clock, private};

thread_local! {
    static LOGGER: RefCell<Option<env_logger::Logger>> = const { RefCell::new(None) };
}

/// Logs a formatted message at a [`Level`], as in `note!(Warn, "cannot open {path}")`.
macro_rules! note {
    ($level:ident, $($message:tt)+) => {
        $crate::runtime::diagnostics::write(log::Level::$level, format_args!($($message)+))
    };
}
pub(crate) use note;

/// Opens the log for the calling thread. If there is no path, or it cannot be opened, nothing is logged.
pub fn open(path: Option<&Path>) {
    let Some(file) = path.and_then(|path| private::options().append(true).create(true).open(path).ok())
    else {
        return;
    };
    let logger = env_logger::Builder::new()
        .filter_level(LevelFilter::Debug)
        .format(|line, record| {
            let seconds = clock::unix_ns() as f64 / 1e9;
            writeln!(line, "{seconds:.6} pid {} {} {}", std::process::id(), record.level(), record.args())
        })
        .target(env_logger::Target::Pipe(Box::new(file)))
        .build();
    LOGGER.set(Some(logger));
}

pub fn close() {
    LOGGER.set(None);
}

pub fn write(level: Level, message: fmt::Arguments<'_>) {
    LOGGER.with_borrow(|logger| {
        if let Some(logger) = logger {
            logger.log(&log::Record::builder().level(level).args(message).build());
        }
    });
}
