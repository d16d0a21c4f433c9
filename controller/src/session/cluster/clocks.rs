//! Measures how far each node's clock is from the controller's, by timing round trips as NTP does.

use std::collections::BTreeMap;

use perftap_common::clock;
use perftap_common::recording::frame::ClockOffset;

use super::connection::Connection;
use super::message::NodeCommand;

/// The number of round trips to each node. Only the quickest is used, since it bounds the offset best.
const ROUND_TRIPS: usize = 8;

pub struct ClockComparison {
    /// The offset of each node's clock, by the name of the node.
    pub offsets: Vec<(String, ClockOffset)>,
    /// The quickest round trip to the slowest node.
    pub round_trip_ns: u64,
}

#[derive(Clone, Copy)]
struct RoundTrip {
    /// The controller's clock as it sent the request.
    sent_unix_ns: u64,
    duration_ns: u64,
    /// The node's clock at some moment of the round trip.
    node_unix_ns: u64,
}

impl RoundTrip {
    /// Returns the offset of the node's clock. That is zero if the clocks may agree, since whatever
    /// synchronizes them is more precise than one round trip.
    fn offset(self) -> ClockOffset {
        let doubt_ns = self.duration_ns / 2;
        let ahead_ns = self.node_unix_ns.wrapping_sub(self.sent_unix_ns + doubt_ns).cast_signed();
        match ahead_ns.unsigned_abs() {
            apart_ns if apart_ns <= doubt_ns => ClockOffset { ahead_ns: 0, doubt_ns: doubt_ns + apart_ns },
            _ => ClockOffset { ahead_ns, doubt_ns },
        }
    }
}

/// Compares the clock of each node of `connection` with this one's.
pub fn compare(connection: &mut Connection) -> ClockComparison {
    let mut quickest: BTreeMap<String, RoundTrip> = BTreeMap::new();
    for _ in 0..ROUND_TRIPS {
        let sent_unix_ns = clock::unix_ns();
        for (node, received) in connection.broadcast_within(connection.timeout(), &NodeCommand::ReadClock) {
            let duration_ns = received.arrived_unix_ns.saturating_sub(sent_unix_ns);
            let trip = RoundTrip { sent_unix_ns, duration_ns, node_unix_ns: received.reply.unix_ns };
            let best = quickest.entry(node).or_insert(trip);
            if trip.duration_ns < best.duration_ns {
                *best = trip;
            }
        }
    }
    ClockComparison {
        round_trip_ns: quickest.values().map(|trip| trip.duration_ns).max().unwrap_or(0),
        offsets: quickest.into_iter().map(|(node, trip)| (node, trip.offset())).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_is_corrected_only_if_it_must_be_wrong() {
        let offset = |node_unix_ns| RoundTrip { sent_unix_ns: 1000, duration_ns: 200, node_unix_ns }.offset();
        assert_eq!(offset(1150), ClockOffset { ahead_ns: 0, doubt_ns: 150 });
        assert_eq!(offset(500), ClockOffset { ahead_ns: -600, doubt_ns: 100 });
    }
}
