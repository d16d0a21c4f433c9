//! Runs the state machine against whatever carries out its steps.

use perftap_common::control::Result;

use super::agent::AgentMachine;
use super::step::{Action, Call, Event, Inputs};

/// Carries out the steps of an [`AgentMachine`].
pub trait Executor {
    /// Reads the clock, and lends the state that the next step may look at.
    fn inputs(&self) -> Inputs<'_>;
    fn perform(&mut self, action: Action);
    /// Returns the reply, if the call has one. Only the board can make a call fail.
    fn call(&mut self, call: Call) -> Result<Option<Event>>;
}

/// Gives the machine an event, and then the reply to each call, until it has no more to ask.
///
/// After an error the machine is in a state from which it repeats the call at a later event.
pub fn dispatch(machine: &mut AgentMachine, executor: &mut impl Executor, event: Event) -> Result<()> {
    let mut next = Some(event);
    while let Some(event) = next {
        let step = machine.step(event, executor.inputs());
        for action in step.actions {
            executor.perform(action);
        }
        let Some(call) = step.call else { break };
        next = executor.call(call)?;
    }
    Ok(())
}
