//! The protocol's version, and the limits that follow from the board's fixed size.

/// The version of the protocol. A process leaves a live board of any other version alone.
pub const VERSION: u32 = 1;

/// What an agent understands within this version. Revision 1 added events with all of perf's modifiers.
pub const REVISION: u8 = 2;

/// From this revision on, an agent can take windows while its flight recorder runs.
pub const REVISION_OF_WINDOWS_BESIDE_RECORDER: u8 = 2;

/// The number of slots on a board.
pub const MAX_AGENTS: usize = 4096;

/// The most that a session's values of `--keep` may add up to. The board lists the numbers of the kept windows.
pub const MAX_KEPT: u32 = 4096;

/// Two messages of this length fit in a slot beside its other fields.
const MAX_MESSAGE_BYTES: usize = 460;

/// Cuts a message so that it fits its place on the board.
pub(super) fn truncate_message(mut message: String) -> String {
    while message.len() > MAX_MESSAGE_BYTES {
        message.pop();
    }
    message
}
