//! Lets a verb that runs for a long time end cleanly on a signal.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// Catches `signals`, and returns a function that says whether one has arrived. A second one kills the
/// process.
pub fn catch(signals: &[libc::c_int]) -> io::Result<impl Fn() -> bool + use<>> {
    let has_arrived = Arc::new(AtomicBool::new(false));
    for signal in signals {
        // A second SIGHUP must not kill, since one hang-up can bring both the shell's and the kernel's.
        if *signal != libc::SIGHUP {
            signal_hook::flag::register_conditional_default(*signal, Arc::clone(&has_arrived))?;
        }
        signal_hook::flag::register(*signal, Arc::clone(&has_arrived))?;
    }
    Ok(move || has_arrived.load(Ordering::Relaxed))
}
