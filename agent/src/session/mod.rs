//! An agent's life in a session: it joins, carries out commands, and leaves.
//!
//! [`launch`] starts the control thread, which takes a slot ([`membership`]) and runs the
//! [`control_loop`]. That loop decides nothing itself. It reports events to the pure [`state_machine`],
//! and does what the machine's steps say. At the job's end, [`handover`] may pass the slot on.

mod control_loop;
pub mod handover;
pub mod launch;
mod main_thread;
pub mod membership;
mod state_machine;
