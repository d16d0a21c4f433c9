//! Carries out the board's order: whose part it is, arming, and beginning at its time.

use std::time::{Duration, Instant};

use perftap_common::clock;
use perftap_common::control::{Begins, Member, Order, Result};
use perftap_common::process::ProcessId;
use perftap_common::recording::directory;
use perftap_common::spec::Spec;

use super::Watch;
use crate::kernel::Linux;
use crate::proc::coverage;
use crate::proc::tree::Tree;
use crate::record::measurement::{ArmedMeasurement, Owner};
use crate::record::window::Window;
use crate::runtime::diagnostics::note;

use crate::sources::regions::server::Desk;

/// A timed window runs its full length from when it opens, unless opening took longer than this.
const OPENING_ALLOWANCE_NS: u64 = 1_000_000_000;

/// This long before an agreed instant we stop listening for commands, and get set.
pub const GET_SET_NS: u64 = 15_000_000;

/// Looking whether an armed job has new threads gets a hundredth of the time.
const LOOK_SHARE: u32 = 100;

/// An order's events, which are open and wait.
pub struct Held {
    pub order_id: u64,
    pub measurement: ArmedMeasurement,
    next_look: Instant,
}

/// Who measures this agent's process.
pub enum Part {
    Ours(Tree),
    /// The agent that has the whole CPUs.
    Anothers,
    /// An agent above it, whose events it may have inherited. Nothing may count twice.
    Under(Member),
}

impl Watch<'_> {
    /// For an order or a schedule that was given at `given_ns`. A session may have thousands of
    /// agents, so an agent with no children looks at none of them if it can.
    pub(super) fn part(&self, given_ns: u64, spec: &Spec) -> Result<Part> {
        let (me, board) = (&self.seat.slot, &self.seat.board);
        let were_there = |among: &dyn Fn(ProcessId) -> bool| -> Result<Vec<Member>> {
            let members = board.members_where(|slot| {
                slot.process != me.process && slot.joined_ns <= given_ns && among(slot.process)
            });
            Ok(members?.into_iter().filter(Member::is_live).collect())
        };
        if spec.cpus.is_some() {
            let is_first = given_ns >= me.joined_ns && self.seat.is_first_among(&were_there(&|_| true)?);
            return Ok(if is_first { Part::Ours(self.tree.clone()) } else { Part::Anothers });
        }
        if given_ns < me.joined_ns {
            let above = coverage::above(me.process, self.settings.launch);
            if let Some(member) = board
                .members_where(|slot| above.contains(&slot.process))?
                .into_iter()
                .find(Member::is_serving)
            {
                return Ok(Part::Under(member));
            }
        }
        let mut tree = self.tree.clone();
        if board.header()?.slots_used > 1 && tree.has_more_than_root(&Linux) {
            tree.foreign = were_there(&|_| true)?.iter().map(|member| member.slot.process).collect();
        }
        self.regions.lock().yield_to(me.process, &tree.foreign);
        Ok(Part::Ours(tree))
    }

    pub(super) fn owner(&self) -> Owner<'_> {
        Owner {
            session: &self.seat.wanted.session.name,
            slot: &self.seat.slot,
            kernel: self.kernel(),
            helper: self.desk.iter().flatten().map(Desk::thread).next(),
        }
    }

    /// Returns false while the order's instant is still to come.
    pub(super) fn carry_out(&mut self, order: &Order) -> Result<bool> {
        let deadline = |delay_ns: u64| {
            Some(order.begins_ns()?.saturating_add(order.duration_ns?).saturating_add(delay_ns))
        };
        self.deadline_ns = deadline(0);
        if self.attempted == Some(order.id) {
            return Ok(true);
        }
        self.seat.slot.failure = None;
        let now_ns = clock::monotonic_ns();
        // Also one that was stopped, where the others have gone on without it.
        let is_late = order.begins_ns().is_some_and(|begins_ns| {
            begins_ns < self.joined_ns || (order.is_partial && now_ns > begins_ns + OPENING_ALLOWANCE_NS)
        });
        let mut held = match self.held.take() {
            Some(held) => held,
            None => match self.part(order.id, &order.spec)? {
                Part::Ours(tree) => {
                    let is_armed = matches!(order.begins, Begins::Held { until_ns: None });
                    match ArmedMeasurement::arm(
                        &self.owner(),
                        tree,
                        &order.spec,
                        is_armed,
                        Some(&self.regions),
                    ) {
                        Ok(measurement) => {
                            Held { order_id: order.id, measurement, next_look: Instant::now() }
                        }
                        Err(why) => return self.refuse(order, is_late, &why.to_string()),
                    }
                }
                Part::Anothers => {
                    self.attempted = Some(order.id);
                    return Ok(true);
                }
                Part::Under(member) => {
                    self.under = Some(member);
                    return Ok(true);
                }
            },
        };
        let at_ns = match order.begins {
            Begins::Now(_) => None,
            Begins::At(at_ns) if clock::monotonic_ns() + GET_SET_NS >= at_ns => Some(at_ns),
            Begins::At(_) | Begins::Held { .. } => {
                held.measurement.hold();
                self.held = Some(held);
                return Ok(order.begins_ns().is_none());
            }
        };
        self.attempted = Some(order.id);
        let measurement = held.measurement.start(at_ns);
        let start_ns = measurement.start_ns();
        match Window::open(measurement, order, &self.seat.output, is_late) {
            Ok(window) => self.window = Some(window),
            Err(error) => return self.refuse(order, is_late, &directory::explain(&self.seat.output, &error)),
        }
        note!(Info, "opened window {}", order.window);
        if let (Begins::Now(told_ns), false) = (order.begins, is_late) {
            self.deadline_ns = deadline(start_ns.saturating_sub(told_ns).min(OPENING_ALLOWANCE_NS));
        }
        self.next_flush_ns = start_ns + clock::nanos(self.settings.flush);
        Ok(true)
    }

    fn refuse(&mut self, order: &Order, is_late: bool, why: &str) -> Result<bool> {
        note!(Error, "{why}");
        self.attempted = Some(order.id);
        let why = if self.seat.slot.rank.is_some() {
            format!("{}: {why}", self.seat.slot.who())
        } else {
            why.into()
        };
        self.seat.slot.set_failure(order.window, why.clone());
        let is_alone = || {
            self.seat.board.members().is_ok_and(|members| members.iter().filter(|m| m.is_live()).count() <= 1)
        };
        // All or nothing, unless the others have been measuring for a while.
        if !(is_late || order.is_partial) || is_alone() {
            // Its number may go to another window.
            self.fired.retain(|fired| fired.window() != order.window);
            self.seat.board.refuse(order.id, &why)?;
        }
        Ok(true)
    }

    /// A thread that is born while an order is held would have no row of its own, so we arm anew.
    pub(super) fn keep_armed(&mut self) -> Result<()> {
        let Some((order, held)) = self.seat.wanted.order.clone().zip(self.held.as_mut()) else {
            return Ok(());
        };
        let began = Instant::now();
        match order.begins {
            Begins::Held { until_ns: Some(until_ns) } if clock::monotonic_ns() >= until_ns => {
                self.seat.board.abandon(order.id, "the controller that armed it has gone")?;
            }
            Begins::Held { until_ns: None } if began >= held.next_look => {
                if !held.measurement.refresh() {
                    self.held = None;
                    self.carry_out(&order)?;
                }
                let pause = (began.elapsed() * LOOK_SHARE).max(Duration::from_millis(50));
                self.held.iter_mut().for_each(|held| held.next_look = began + pause);
            }
            _ => {}
        }
        Ok(())
    }
}
