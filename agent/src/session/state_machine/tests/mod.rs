//! Tests the state machine and the real `Board` together, with no kernel, clock or file.
//!
//! `world` simulates shared memory and the recording's directory, `agent` carries out steps on them, and
//! `simulation` runs several agents in simulated time. Those three assert the invariants as they go, so
//! every story and every random sequence checks all of them.

mod agent;
mod beside_recorder;
mod properties;
mod simulation;
mod stories;
mod world;
