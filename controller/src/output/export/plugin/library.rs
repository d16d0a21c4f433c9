//! Loads a plugin's shared library, and calls its four functions.

use std::ffi::{CString, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::record::{PluginRecord, RawRecord};
use crate::support::console;

// These three constants repeat those of `perftap_plugin.h`.
const VERSION_MAJOR: u32 = 1;
const VERSION_MINOR: u32 = 0;
const WRONG_VERSION: c_int = -1;

const MAX_BATCH_RECORDS: usize = 1024;

const INITIALIZE: &str = "perftap_plugin_initialize";
const WRITE_RECORDS: &str = "perftap_plugin_write_records";
const WRITE_RECORD: &str = "perftap_plugin_write_record";
const FINALIZE: &str = "perftap_plugin_finalize";

/// A loaded plugin, and the records that are waiting to be passed to it.
pub struct Plugin {
    path: PathBuf,
    initialize: unsafe extern "C" fn(major: u32, minor: u32, output: *const c_char) -> c_int,
    write_records: unsafe extern "C" fn(records: *const *const RawRecord, count: usize) -> c_int,
    write_record: unsafe extern "C" fn(record: *const RawRecord) -> c_int,
    finalize: unsafe extern "C" fn() -> c_int,
    batch: Vec<PluginRecord>,
}

impl Plugin {
    /// Loads and initializes the plugin at `path`, calls `feed`, and finalizes the plugin even if `feed`
    /// fails. The plugin decides what to do with `output`, which is the value of `-o`.
    pub fn run<T>(path: &Path, output: &Path, feed: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        // A closed pipe must give the plugin an error, and not kill this process before it is finalized.
        console::ignore_sigpipe();
        let mut plugin = Self::load(path)?;
        plugin.call_initialize(output)?;
        let outcome = feed(&mut plugin);
        // SAFETY: the plugin has been initialized, and the function takes no arguments.
        let status = unsafe { (plugin.finalize)() };
        let value = outcome?;
        plugin.check_status(FINALIZE, status)?;
        Ok(value)
    }

    fn load(path: &Path) -> Result<Self> {
        // The dynamic loader does not look for a bare name in the current directory, but the user means that.
        let resolved = if path.exists() { std::path::absolute(path)? } else { path.into() };
        // `RTLD_NOW` reports an undefined symbol here. Lazy binding would kill this process at its first use.
        // SAFETY: loading runs the library's constructors, and the user has asked for this library to be run.
        let library = unsafe { Library::open(Some(&resolved), RTLD_NOW | RTLD_LOCAL) }
            .with_context(|| format!("cannot load the plugin {}", path.display()))?;
        // The library is never unloaded, since it may have threads or exit handlers.
        let library: &'static Library = Box::leak(Box::new(library));
        // SAFETY: `perftap_plugin.h` gives each of these functions the type of its field.
        unsafe {
            Ok(Self {
                path: path.into(),
                initialize: find_function(library, path, INITIALIZE)?,
                write_records: find_function(library, path, WRITE_RECORDS)?,
                write_record: find_function(library, path, WRITE_RECORD)?,
                finalize: find_function(library, path, FINALIZE)?,
                batch: Vec::new(),
            })
        }
    }

    fn call_initialize(&self, output: &Path) -> Result<()> {
        let output = CString::new(output.as_os_str().as_bytes())?;
        // SAFETY: the string outlives the call.
        let status = unsafe { (self.initialize)(VERSION_MAJOR, VERSION_MINOR, output.as_ptr()) };
        if status == WRONG_VERSION {
            bail!(
                "{INITIALIZE} of the plugin {} refuses version {VERSION_MAJOR}.{VERSION_MINOR}; rebuild it \
                 with the perftap_plugin.h in `perftap lib-path --include-dir`",
                self.path.display()
            );
        }
        self.check_status(INITIALIZE, status)
    }

    /// Adds a record to the batch, and passes the batch to the plugin once it is full.
    pub(super) fn queue(&mut self, record: PluginRecord) -> Result<()> {
        self.batch.push(record);
        if self.batch.len() == MAX_BATCH_RECORDS { self.flush() } else { Ok(()) }
    }

    /// Passes the queued records to the plugin. The header promises that a batch is never empty.
    pub(super) fn flush(&mut self) -> Result<()> {
        if self.batch.is_empty() {
            return Ok(());
        }
        let batch = std::mem::take(&mut self.batch);
        let frame_pointers: Vec<_> = batch.iter().map(PluginRecord::frame_pointers).collect();
        let raw_records: Vec<RawRecord> =
            batch.iter().zip(&frame_pointers).map(|(record, frames)| record.to_raw(frames)).collect();
        let pointers: Vec<*const RawRecord> = raw_records.iter().map(std::ptr::from_ref).collect();
        // SAFETY: the four vectors above own everything that is pointed to, and they outlive the call.
        let status = unsafe { (self.write_records)(pointers.as_ptr(), pointers.len()) };
        self.check_status(WRITE_RECORDS, status)
    }

    /// Passes the queued records to the plugin, and then this record on its own.
    pub(super) fn write_now(&mut self, record: &PluginRecord) -> Result<()> {
        self.flush()?;
        let frame_pointers = record.frame_pointers();
        // SAFETY: `record` and `frame_pointers` own everything that is pointed to, and they outlive the call.
        let status = unsafe { (self.write_record)(&record.to_raw(&frame_pointers)) };
        self.check_status(WRITE_RECORD, status)
    }

    fn check_status(&self, function: &str, status: c_int) -> Result<()> {
        if status != 0 {
            bail!("{function} of the plugin {} has failed with {status}", self.path.display());
        }
        Ok(())
    }
}

/// Returns a pointer to the function `name` of the plugin that was loaded from `path`.
///
/// # Safety
///
/// `F` must be a function pointer type that matches the function's signature.
unsafe fn find_function<F: Copy>(library: &'static Library, path: &Path, name: &str) -> Result<F> {
    // SAFETY: the caller vouches for the type, and the pointer stays valid since the library is static.
    match unsafe { library.get::<F>(name) } {
        Ok(symbol) => Ok(*symbol),
        Err(_) => bail!("the plugin {} has no function {name}; see perftap_plugin.h", path.display()),
    }
}
