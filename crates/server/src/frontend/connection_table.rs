//! The open connections of all ports, and their limits in number and in time.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};

use super::connection::{Activity, Command, Protocol};
use crate::base::{Level, Throttle};
use crate::service::Service;

/// For a TLS handshake, HTTP's headers, the preface of HTTP/2, and the answer to a GOAWAY.
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);

/// While a model is refused memory, a client that takes nothing of a response has this long.
const READ_TIMEOUT: Duration = Duration::from_secs(10);

/// While the server drains, a connection with no request is closed after this much silence.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(300);

/// The preface of HTTP/2 and an empty frame of settings.
const PREFACE_BYTES: u64 = 24 + 9;

/// A connection that has received no more than this has small buffers.
const SHRINK_THRESHOLD: u64 = 16 << 10;

pub struct ConnectionTable {
    service: Arc<Service>,
    entries: Vec<Entry>,
    limit: usize,
    full_log: Throttle,
    /// The bytes received since [`Self::sweep`] last returned.
    traffic: u64,
}

struct Entry {
    /// The connection has ended when this is the only reference.
    activity: Arc<Activity>,
    protocol: Protocol,
    opened: Instant,
    /// Since when it has been in `phase`, with no progress.
    since: Instant,
    phase: Phase,
    /// Since when it has had something to send, and sent nothing.
    unsent_since: Instant,
    /// The counts of its activity at the last sweep.
    received: u64,
    sent: u64,
    requests: u64,
    received_when_shrunk: u64,
    is_draining: bool,
    is_evicted: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Headers,
    Busy,
    Idle,
}

impl ConnectionTable {
    pub fn new(service: Arc<Service>) -> Self {
        // Workers and the repository need descriptors too.
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) as usize;
        let limit = service.shared.options.max_connections.min(descriptors / 4 * 3);
        Self { service, entries: Vec::new(), limit, full_log: Throttle::default(), traffic: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Lists a new connection, unless there is no room for it.
    pub fn admit(&mut self, protocol: Protocol) -> Option<Arc<Activity>> {
        if self.entries.len() >= self.limit && !self.make_room() {
            return None;
        }
        let (activity, now) = (Arc::<Activity>::default(), Instant::now());
        self.entries.push(Entry {
            activity: activity.clone(),
            protocol,
            opened: now,
            since: now,
            phase: Phase::Headers,
            unsent_since: now,
            received: 0,
            sent: 0,
            requests: 0,
            received_when_shrunk: 0,
            is_draining: false,
            is_evicted: false,
        });
        Some(activity)
    }

    /// Closes the connection that has waited longest for its client. To refuse the new one instead
    /// would let a client that only connects keep all others out.
    fn make_room(&mut self) -> bool {
        self.forget_ended();
        if self.entries.iter().filter(|entry| !entry.is_evicted).count() < self.limit {
            return true;
        }
        self.service.metrics.dropped_connections.fetch_add(1, Relaxed);
        if self.full_log.is_due() {
            let message = format_args!(
                "{} connections are open, which is all that --max-connections and ulimit -n allow; \
                 idle ones are closed, and with none idle, new ones",
                self.limit
            );
            self.service.shared.log.write(Level::Warning, message);
        }
        let waiting =
            self.entries.iter_mut().filter(|it| !it.is_evicted && it.activity.is_waiting());
        let Some(oldest) = waiting.min_by_key(|entry| entry.since) else { return false };
        oldest.is_evicted = true;
        oldest.activity.send(Command::CloseIfWaiting);
        true
    }

    fn forget_ended(&mut self) {
        for entry in self.entries.extract_if(.., |entry| Arc::strong_count(&entry.activity) == 1) {
            self.traffic += entry.activity.received.load(Relaxed) - entry.received;
        }
    }

    /// Applies the time limits, and returns how many bytes were received since the last time.
    pub fn sweep(&mut self, is_stopping: bool) -> u64 {
        self.forget_ended();
        let (now, options) = (Instant::now(), &self.service.shared.options);
        let is_short_of_memory = self.service.shared.is_short_of_memory.swap(false, Relaxed);
        for entry in &mut self.entries {
            self.traffic += entry.observe(now);
            let max_age = Some(options.grpc_max_connection_age)
                .filter(|&age| age > 0 && entry.protocol == Protocol::Grpc);
            let overage = max_age
                .and_then(|age| (now - entry.opened).checked_sub(Duration::from_millis(age)));
            let grace = Duration::from_millis(options.grpc_max_connection_age_grace);
            if overage.is_some_and(|overage| !grace.is_zero() && overage > grace) {
                entry.activity.send(Command::Close);
            } else if is_short_of_memory && now - entry.unsent_since > READ_TIMEOUT {
                let message = format_args!(
                    "closing a connection that took nothing for {READ_TIMEOUT:?} while memory is short"
                );
                self.service.shared.log.write(Level::Warning, message);
                entry.activity.send(Command::Close);
            } else if let Some(command) = entry.next_command(now, is_stopping, overage.is_some()) {
                entry.activity.send(command);
            }
        }
        self.service.metrics.open_connections.store(self.entries.len() as u64, Relaxed);
        std::mem::take(&mut self.traffic)
    }
}

impl Entry {
    /// Catches up with the connection, and returns how many bytes it has received meanwhile.
    fn observe(&mut self, now: Instant) -> u64 {
        let activity = &self.activity;
        let [received, sent, requests] =
            [&activity.received, &activity.sent, &activity.requests].map(|it| it.load(Relaxed));
        let phase = match self.protocol {
            _ if activity.is_busy() => Phase::Busy,
            Protocol::Grpc if received >= PREFACE_BYTES => Phase::Idle,
            _ if activity.is_between_requests() => Phase::Idle,
            _ => Phase::Headers,
        };
        // Headers that trickle in are no progress.
        let has_moved = phase != Phase::Headers && (received, sent) != (self.received, self.sent);
        if has_moved || phase != self.phase || requests != self.requests {
            self.since = now;
        }
        if sent != self.sent || !activity.has_unsent() {
            self.unsent_since = now;
        }
        if activity.is_write_blocked.load(Relaxed) {
            if sent != self.sent {
                activity.report_progress();
            }
            // It then tries to write again.
            activity.wake();
        }
        let new_bytes = received - self.received;
        (self.phase, self.received, self.sent, self.requests) = (phase, received, sent, requests);
        self.is_evicted = false;
        new_bytes
    }

    fn next_command(&mut self, now: Instant, is_stopping: bool, is_old: bool) -> Option<Command> {
        let quiet = now - self.since;
        // HTTP/1 cannot warn a client that is about to send. Its next response says to close.
        if (is_stopping || is_old) && self.protocol == Protocol::Grpc && !self.is_draining {
            (self.is_draining, self.since) = (true, now);
            return Some(Command::Drain);
        }
        match self.phase {
            // A body that never comes would leave the models no time to finalize.
            Phase::Busy => {
                (is_stopping && quiet > HEADER_TIMEOUT).then_some(Command::CloseIfWaiting)
            }
            _ if is_stopping => (quiet > DRAIN_TIMEOUT).then_some(Command::CloseIfWaiting),
            Phase::Idle if is_old => (quiet > HEADER_TIMEOUT).then_some(Command::CloseIfWaiting),
            Phase::Headers => (quiet > HEADER_TIMEOUT).then_some(Command::CloseIfWaiting),
            Phase::Idle => {
                let has_grown = self.received - self.received_when_shrunk > SHRINK_THRESHOLD;
                (has_grown && !quiet.is_zero()).then(|| {
                    self.received_when_shrunk = self.received;
                    Command::Shrink
                })
            }
        }
    }
}
