//! One worker process, from its start to how it ended. What it says is for higher layers to act on.

pub mod child;
pub mod environment;
pub mod instances;
mod stacks;
pub mod wait;

use std::cell::OnceCell;
use std::os::fd::AsFd;
use std::process::Command;
use std::time::Duration;
use std::{io, thread};

use rustix::process::Signal;
use tensorferry::Error;
use tensorferry_core::process::pass_descriptor;

use self::child::Child;
pub use self::child::Spawner;
pub use self::environment::{ENV_PATH_PARAMETER, Environment, Environments};
pub use self::instances::Instance;
pub use self::wait::{HANG_THRESHOLD, LoadError, Wait, Wanted};
use crate::base::{POLL_INTERVAL, Shared};
use crate::wire::{Channel, Handshake, Reply, SpinWait, WorkerAddress};

/// Responses are bounded by their windows. This bounds what a model logs.
const MAX_REPLIES: usize = 16384;

/// Dropping it kills the worker.
pub struct Process {
    pub address: WorkerAddress,
    /// Carries the answers to its calls to other models.
    pub results: Channel,
    spin: SpinWait,
    child: Box<dyn Child>,
    /// Why a reply could not be read. No later one is, or a stream would go on with a gap.
    loss: OnceCell<String>,
}

impl Process {
    pub fn start(
        shared: &Shared,
        spawner: &Spawner,
        name: &str,
        mut command: Command,
    ) -> tensorferry::Result<Self> {
        stacks::watch(shared, name, &mut command).map_err(Error::os("make a pipe"))?;
        if shared.options.dev {
            let input =
                io::stdin().as_fd().try_clone_to_owned().map_err(Error::os("pass stdin"))?;
            pass_descriptor(&mut command, "TENSORFERRY_STDIN_FD", input);
        }
        let channel = |maxsize| Channel::new(&shared.control_arena, &shared.arena, maxsize);
        let (orders, notices) = (channel(0)?, channel(0)?);
        let (replies, results) = (channel(MAX_REPLIES)?, channel(0)?);
        let their_replies = replies.clone();
        let on_exit = move || their_replies.send_unless_full(&Reply::Exited);
        let child = spawner(command, orders.clone(), Box::new(on_exit))?;
        let handshake = Handshake {
            notices: notices.clone(),
            replies: replies.clone(),
            results: results.clone(),
            window: shared.options.stream_buffer_size,
        };
        let address = WorkerAddress { pid: child.pid(), orders, notices, replies };
        let (spin, loss) = Default::default();
        let process = Self { address, results, spin, child, loss };
        process.address.orders.send_control(&handshake).map(|()| process)
    }

    /// The worker's next reply, or `None` after about `timeout` without one. The error
    /// says how it ended, and comes only after all that it said.
    pub fn recv(&self, timeout: Duration) -> Result<Option<Reply>, String> {
        if let Some(loss) = self.loss.get() {
            thread::sleep(POLL_INTERVAL / 10);
            return self.child.exit().map_or(Ok(None), |how| Err(format!("{how}; {loss}")));
        }
        let replies = &self.address.replies;
        self.spin.wait(replies);
        match replies.recv(timeout) {
            Ok(Some(Reply::Exited)) => Err(self.child.exit().unwrap_or_default()),
            // A full channel had no room for `Exited`.
            Ok(None) => self.child.exit().filter(|_| replies.is_empty()).map_or(Ok(None), Err),
            Ok(reply) => Ok(reply),
            Err(error) => {
                // Its device failed, say. There is no telling which request the reply was for.
                self.loss.get_or_init(|| error.to_string());
                self.kill();
                match error {
                    // It was dying already, so its exit status names the cause. Its driver may
                    // hold that back for any time.
                    Error::PeerDied(_) => Ok(None),
                    _ => Err(format!("was killed, as its reply was lost: {error}")),
                }
            }
        }
    }

    pub fn lost_no_reply(&self) -> bool {
        self.loss.get().is_none()
    }

    /// Has it write its stacks and die, even if it is stuck with the GIL. Nothing else uses this
    /// signal, and it leaves no core file.
    pub fn kill_with_stacks(&self) {
        self.child.signal(Signal::STKFLT);
    }

    pub fn kill(&self) {
        self.child.kill();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
