//! Makes a process's first request of its agent.

use std::time::{Duration, Instant};

use nix::errno::Errno;

use crate::proc::coverage;
use crate::sources::regions::shared::protocol::{Message, REPLY_TIMEOUT, RegionClient, ThreadRequest};

/// The delays between attempts to reach a region server that is still starting.
const FIRST_RETRY_DELAY: Duration = Duration::from_micros(100);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(20);

/// Sends a request to the nearest agent that measures this process. If that agent runs no region server yet, this
/// asks for one on the board and waits for it.
pub fn ask_nearest_agent(request: ThreadRequest) -> Option<(RegionClient, Message)> {
    let began = Instant::now();
    let mut delay = FIRST_RETRY_DELAY;
    loop {
        let (session, member) = coverage::nearest_agents().into_iter().next()?;
        let client = RegionClient::new(&member.slot).ok()?;
        match client.request(request) {
            Err(Errno::ECONNREFUSED) if began.elapsed() < REPLY_TIMEOUT => {
                session.board.request_region_servers().ok()?
            }
            reply => return Some((client, reply.ok()?)),
        }
        std::thread::sleep(delay);
        delay = (2 * delay).min(MAX_RETRY_DELAY);
    }
}
