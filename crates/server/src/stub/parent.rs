//! Ending the worker when the server has ended.

use rustix::process::{
    Pid, Signal, getpid, getppid, kill_process, kill_process_group, set_parent_process_death_signal,
};
use tensorferry::{Error, Result};

/// The server's process.
pub struct Parent(Option<Pid>);

impl Parent {
    pub fn watch() -> Result<Self> {
        // KILL would orphan the model's own processes. `exit_if_gone` ends them and us, and this
        // signal lets it do so in a worker that was stopped.
        set_parent_process_death_signal(Some(Signal::CONT))
            .map_err(Error::os("ask to die with the server"))?;
        Ok(Self(getppid()))
    }

    pub fn is_alive(&self) -> bool {
        getppid() == self.0
    }

    pub fn exit_if_gone(&self) {
        if !self.is_alive() {
            let _ = kill_process_group(getpid(), Signal::KILL);
            // The model may have left the group.
            let _ = kill_process(getpid(), Signal::KILL);
        }
    }
}
