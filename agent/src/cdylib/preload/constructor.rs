//! What runs when the library is loaded, and when the process exits normally.

use nix::unistd::{getpid, getsid};

use super::hooks::next;
use super::isolation::heap;
use super::{daemon_mark, environment, lifecycle};
use crate::proc::coverage::{self, Coverage};
use crate::runtime::panics::catch_on_job_thread;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = on_load;

#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = on_exit;

extern "C" fn on_load() {
    catch_on_job_thread(|| {
        next::resolve_all();
        heap::install_fork_handlers();
        start_agent_unless_covered();
    });
}

fn start_agent_unless_covered() {
    if let Some(launch) = environment::obviously_covering_launch() {
        daemon_mark::set_job_root(launch.process);
        return;
    }
    let Some(session) = environment::session() else { return };
    let launch = session.variables.launch();
    let (root, is_orphan) = match coverage::of_this_process(&session.segment, launch) {
        Coverage::Uncovered => (lifecycle::start_preloaded_agent(), false),
        Coverage::Covered { root, is_orphan } => (Some(root), is_orphan),
        Coverage::Excluded => return,
    };
    if let Some(root) = launch.map(|launch| launch.process).or(root) {
        daemon_mark::set_job_root(root);
    }
    if is_orphan || getsid(None) == Ok(getpid()) {
        daemon_mark::mark_this_process();
    }
}

extern "C" fn on_exit() {
    lifecycle::before_exit();
    catch_on_job_thread(lifecycle::remove_exit_mark);
}
