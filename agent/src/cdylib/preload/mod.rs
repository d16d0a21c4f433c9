//! Makes the agent a library that can be preloaded.
//!
//! A process starts an agent only if no ancestor's agent covers it. Otherwise the library stays *dormant*:
//! it has no thread and no descriptor, and its hooks go straight on to libc.
//!
//! | module | job |
//! |---|---|
//! | `constructor` | Decides, when the library is loaded, whether this process needs an agent |
//! | `hooks` | Interposes on the calls of libc that the agent must know of |
//! | [`lifecycle`] | Starts the agent, ends it, and restarts it around calls that need a single thread |
//! | `environment` | Finds the session in the environment |
//! | `daemon_mark` | Lets the job's agent find a process that has detached itself |
//! | `credentials` | Compares a thread's credentials with the agent's |
//! | `successor` | Runs the library as an outside agent, if the job outlives its first process |
//! | `isolation` | Keeps the library off the job's allocator |
//! | `objects` | Finds the loaded shared objects |

mod constructor;
mod credentials;
mod daemon_mark;
mod environment;
mod hooks;
mod isolation;
pub mod lifecycle;
mod no_backtrace;
mod objects;
mod successor;
