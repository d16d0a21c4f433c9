//! An agent's life in a session: it joins, obeys commands, and leaves.

pub mod control_loop;
pub mod handover;
pub mod launch;
pub mod main_thread;
pub mod membership;
