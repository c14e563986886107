//! A worker as the operating system sees it.

use std::os::unix::process::ExitStatusExt;
use std::process::{self, Command, ExitStatus};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use rustix::io::Errno;
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid,
};
use tensorferry::{Error, Result};

use crate::base::locked;
use crate::wire::Channel;

/// Starts a worker that reads the channel, and calls the function once it has ended. Tests give
/// the server one that starts a thread.
pub type Spawner = Box<dyn Fn(Command, Channel, OnExit) -> Result<Box<dyn Child>> + Send + Sync>;

pub type OnExit = Box<dyn FnOnce() + Send>;

pub trait Child: Send {
    fn pid(&self) -> u32;

    /// How it ended, once it has.
    fn exit(&self) -> Option<String>;

    /// Kills it and its own children, unless it has ended.
    fn kill(&self);

    /// Signals it alone, unless it has ended.
    fn signal(&self, signal: Signal);
}

struct OsChild {
    pid: Pid,
    /// While this is locked and `None`, the pid is still the worker's.
    exit: Arc<Mutex<Option<String>>>,
}

/// The [`Spawner`] of real processes.
pub fn spawn_process(command: Command, orders: Channel, on_exit: OnExit) -> Result<Box<dyn Child>> {
    let exit = Arc::<Mutex<_>>::default();
    let (their_exit, (started, start)) = (exit.clone(), mpsc::channel());
    // The kernel signals a worker when the *thread* that started it ends, so that one waits.
    let parent = move || match orders.spawn(command) {
        Ok(child) => {
            let _ = started.send(Ok(Pid::from_child(&child)));
            wait_for_exit(child, &their_exit);
            on_exit();
        }
        Err(error) => drop(started.send(Err(error))),
    };
    let thread = thread::Builder::new().name("parent".into());
    thread.spawn(parent).map_err(Error::os("start a thread"))?;
    let pid = start.recv().map_err(|_| Error::Interrupted)??;
    Ok(Box::new(OsChild { pid, exit }))
}

impl Child for OsChild {
    fn pid(&self) -> u32 {
        self.pid.as_raw_pid() as u32
    }

    fn exit(&self) -> Option<String> {
        locked(&self.exit).clone()
    }

    fn kill(&self) {
        let exit = locked(&self.exit);
        if exit.is_none() {
            let _ = kill_process_group(self.pid, Signal::KILL);
            // The model may have left the group.
            let _ = kill_process(self.pid, Signal::KILL);
        }
    }

    fn signal(&self, signal: Signal) {
        let exit = locked(&self.exit);
        if exit.is_none() {
            let _ = kill_process(self.pid, signal);
        }
    }
}

fn wait_for_exit(mut child: process::Child, exit: &Mutex<Option<String>>) {
    let pid = Pid::from_child(&child);
    let unreaped = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    while matches!(waitid(WaitId::Pid(pid), unreaped), Err(Errno::INTR)) {}
    let mut exit = locked(exit);
    // Its children would keep its memory, and perhaps its device.
    let _ = kill_process_group(pid, Signal::KILL);
    *exit = Some(child.wait().map_or_else(|error| format!("ended ({error})"), describe));
}

fn describe(status: ExitStatus) -> String {
    match status.code() {
        Some(code) => format!("exited with code {code}"),
        None => {
            let hint = (status.signal() == Some(Signal::KILL.as_raw()))
                .then_some(", perhaps for lack of memory");
            format!("was killed by {}{}", status.to_string().replace(':', ""), hint.unwrap_or(""))
        }
    }
}
