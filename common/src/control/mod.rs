//! The control protocol, by which controllers command the agents of a session on one machine.
//! `docs/protocol.md` specifies it.
//!
//! - `protocol` holds the rules. It makes no system call, and reaches the outside only through a
//!   [`Medium`], so tests run the same code on a simulated one.
//! - `shm` is the only code that opens a session's files in `/dev/shm`. [`Shm`] is the real medium.
//! - [`Session`] and [`Client`] are the controller's side. The first reads a session, and the second
//!   gives it commands and waits for the answers.

mod client;
mod error;
pub mod futex;
mod label;
mod limits;
mod protocol;
mod session;
mod shm;
mod silence;
mod started;

pub use client::{Client, DEFAULT_TIMEOUT};
pub use error::{Error, Result};
pub use label::{LabelError, validate_label};
pub use limits::{MAX_AGENTS, MAX_KEPT, VERSION};
pub use protocol::board::{Board, InitialContents};
pub use protocol::layout::Header;
pub use protocol::medium::{CommandWord, EXIT, Hosts, Medium, START, STOP, WakeChannel, WindowStore};
pub use protocol::retention::Retention;
pub use protocol::schedule::{Schedule, ScheduleKind, ScheduleState, Snapshot, Timing};
pub use protocol::slot::{Activity, Member, Presence, Slot, UnsampledThreads};
pub use protocol::state::{Begins, SessionConfig, WantedState, WindowOrder};
pub use protocol::transaction::Issued;
pub use protocol::transition::StartRequest;
pub use protocol::trigger::Trigger;
pub use session::{HOW_TO_BEGIN, Session, describe_agent};
pub use shm::files::{has_board, has_board_below, list_segments};
pub use shm::medium::Shm;
pub use shm::{exited, forward};
pub use started::Started;
