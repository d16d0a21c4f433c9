//! The control thread's loop, and the code that carries out the state machine's steps for real.

mod coverage;
mod event_loop;
mod executor;
mod launcher;
mod measurements;
mod renewal;
mod warm_up;

pub use event_loop::ControlLoop;
