//! The agent's decisions, as state machines that use no kernel, clock or file.
//!
//! [`AgentMachine::step`] takes an [`Event`] and returns a [`Step`](step::Step): some [`Action`]s, and perhaps a
//! [`Call`] whose reply is the next event. [`dispatch()`] repeats that against an [`Executor`], which is
//! the real machine in the control loop and a simulated one in the tests.
//!
//! | file | decides |
//! |---|---|
//! | `agent` | When to read the board, in which order to carry it out, and when to answer |
//! | `window` | When to arm, open, flush and close a window |
//! | `schedule` | What to measure while the schedules wait, and when to save a snapshot |
//! | `trigger` | When to fire one schedule |
//! | `retention` | When a window has closed on all agents, so that `--keep` can be applied |

mod agent;
mod dispatch;
mod retention;
mod schedule;
mod step;
#[cfg(test)]
mod tests;
mod trigger;
mod window;

pub use agent::{AgentMachine, Config};
pub use dispatch::{Executor, dispatch};
pub use step::{
    Action, BoardCall, Call, Coverage, CoveringAgent, Departure, Event, ForwardedCommands, Inputs, ProbePlan,
    ScheduledCondition,
};
